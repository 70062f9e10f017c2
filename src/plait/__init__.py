"""Fast, checked collective communication between processes on CPUs."""

from plait.errors import Error, MismatchError, PeerError, ScheduleError, Timeout, UsageError
from plait.group import Group
from plait.launch import init, spawn
from plait.request import Request

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Group",
    "MismatchError",
    "PeerError",
    "Request",
    "ScheduleError",
    "Timeout",
    "UsageError",
    "init",
    "spawn",
]
