"""Ranks, hosts, links and what they share. Times are in seconds, and rates in bytes a second."""

from plait.topology.parts import Link, Processor, Rate, Shared
from plait.topology.topology import Topology

__all__ = ["Link", "Processor", "Rate", "Shared", "Topology"]
