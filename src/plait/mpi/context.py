"""The state of a communicator, and of this process's part in the job."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import traceback
from typing import Any, NoReturn

from plait import _engine, errors
from plait.calls.dispatch import _FULL_PRECISION
from plait.mpi.constants import ERR_OTHER
from plait.mpi.errors import invalid, translated
from plait.runtime.group import Group


class Context:
    """All references to one communicator share it. Its group closes with the last of them."""

    def __init__(self, group: Group, parent: Context | None = None, kind: str = "intra") -> None:
        group._communicator.loosen_receives()
        if not os.environ.get("PLAIT_TIMEOUT"):
            group._set_timeout(math.inf)  # under MPI, a worker may rightly wait for days
        self.group = group
        self.kind = kind
        self.local = self.remote = range(group.size)
        """Ranks of the group. Those of an intercommunicator are its two sides."""
        self.topology: Any = None
        self.name = ""
        self.errhandler: str = parent.errhandler if parent else "return"
        self.attributes: dict[int, Any] = {}
        self.locks: dict[object, threading.Lock] = {}
        self.private: Any = None
        """A duplicate, on which the program's own receives cannot take a message."""
        self.private_side: Any = None
        self.private_tags = 0

    @functools.cached_property
    def own_broadcast(self) -> _engine.Program:
        """The first round of this rank's `broadcast_object`."""
        group, slot = self.group, _engine.OBJECT_SLOT_BYTES
        return group._calls._routed("broadcast", _FULL_PRECISION, group.rank, None, slot).program

    def duplicate(self, group: Group) -> Context:
        """With the same sides and topology, on another group of the same ranks."""
        made = Context(group, self, self.kind)
        made.local, made.remote, made.topology = self.local, self.remote, self.topology
        return made

    def report(self, error: BaseException) -> BaseException:
        """Return the error to raise, unless the handler says to end the job."""
        error = translated(error)
        if self.errhandler != "return" and isinstance(error, errors.Error):
            traceback.print_exception(error)
            abort(1)
        return error


class Process:
    world: Group | None = None
    is_finalized = False
    abort_status = 0
    thread = 0
    """The one that has called `Init`."""


def world() -> Group:
    if Process.world is None:
        raise not_running()
    return Process.world


def not_running() -> errors.Error:
    state = "Finalize has been called" if Process.is_finalized else "Init has not been called"
    return invalid(ERR_OTHER, f"MPI.{state}")


def abort(errorcode: int) -> NoReturn:
    """The launcher stops the others if the status is not 0. Without one, they get `PeerError`."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        print(f"plait.mpi: rank {world().rank} called Abort({errorcode})", file=sys.stderr)
        sys.stderr.flush()
    os._exit(errorcode % 256 or 1)
