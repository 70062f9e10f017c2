"""Fast, checked collective communication between processes on CPUs."""

import os

from plait.errors import Error, MismatchError, PeerError, ScheduleError, Timeout, UsageError
from plait.launch import init, join, spawn
from plait.runtime.group import Group
from plait.runtime.request import Request, Status, wait_any
from plait.runtime.shared_arrays import array, empty, zeros
from plait.schedule import Schedule
from plait.utils.version import __version__ as __version__


def load_schedule(path: str | os.PathLike[str]) -> Schedule:
    """Read a schedule's file and verify it. The schedule takes the file's stem as its name."""
    from plait import formats  # it is slow to import

    return formats.load_schedule(path)


__all__ = [
    "Error",
    "Group",
    "MismatchError",
    "PeerError",
    "Request",
    "Schedule",
    "ScheduleError",
    "Status",
    "Timeout",
    "UsageError",
    "array",
    "empty",
    "init",
    "join",
    "load_schedule",
    "spawn",
    "wait_any",
    "zeros",
]
