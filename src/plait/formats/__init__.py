"""Reading and writing topologies and schedules."""

from plait.formats.schedule_file import load_schedule, load_schedules, save_schedule
from plait.formats.topology_file import load_topology, save_topology

__all__ = ["load_schedule", "load_schedules", "load_topology", "save_schedule", "save_topology"]
