"""Forming a group, from a launcher's environment or from processes started here."""

from plait.launch.elastic import join
from plait.launch.joining import init
from plait.launch.spawning import spawn

__all__ = ["init", "join", "spawn"]
