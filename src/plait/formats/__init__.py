"""Reading and writing topologies, schedules and collectives."""

from plait.formats.loading import load_collective, load_schedule, load_schedules, load_topology
from plait.formats.saving import convert, save_schedule
from plait.formats.topology_file import save_topology

__all__ = [
    "convert",
    "load_collective",
    "load_schedule",
    "load_schedules",
    "load_topology",
    "save_schedule",
    "save_topology",
]
