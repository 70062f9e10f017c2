"""Algorithms as data: write a schedule with `Builder`, and prove it with `verify`."""

from typing import TYPE_CHECKING

from plait.schedule.builder import Builder
from plait.schedule.custom import Custom
from plait.schedule.schedule import Schedule
from plait.utils import lazy

if TYPE_CHECKING:
    from plait.schedule.verifier import Proof, verify

__all__ = ["Builder", "Custom", "Proof", "Schedule", "verify"]

if not TYPE_CHECKING:  # built-in algorithms run without the verifier
    __getattr__ = lazy.loader(__name__, {"Proof": "verifier", "verify": "verifier"})
