"""Starting and ending, clocks, and what the library says of itself."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import threading
import time
from typing import Any

import plait
from plait.launch import environment as launch_environment
from plait.mpi import constants, context
from plait.mpi.constants import ERR_BUFFER, THREAD_MULTIPLE
from plait.mpi.context import Context, Process
from plait.mpi.errors import invalid
from plait.mpi.intracomm import COMM_SELF, COMM_WORLD
from plait.mpi.requests import Receive

Wtime = time.perf_counter

_TAKEN_PLACE = "_PLAIT_MPI_PLACE"
_attached: list[Any] = []


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """Importing the module does this, unless `mpi4py.rc.initialize` is false."""
    if Is_initialized():
        context.world()
        return THREAD_MULTIPLE
    world = Process.world = _join()
    Process.thread = threading.get_ident()
    for comm, group in (COMM_WORLD, world), (COMM_SELF, world.subgroup([world.rank])):
        comm._refer_to(Context(group))
        comm.name = "MPI_COMM_WORLD" if comm is COMM_WORLD else "MPI_COMM_SELF"
        if _rc("errors", "exception") == "fatal":
            comm._live.errhandler = "fatal"
    atexit.register(_end, os.getpid())
    return THREAD_MULTIPLE


def _join() -> plait.Group:
    """A rank's child inherits its variables, but not its place: it is a world of its own."""
    launcher = launch_environment.launcher()
    place = " ".join(os.environ.get(name, "") for name in (launcher.rank, "MASTER_PORT"))
    pid, _, taken = os.environ.get(_TAKEN_PLACE, "").partition(" ")
    if taken == place and pid != str(os.getpid()):
        return plait.init(rank=0, size=1)
    group = plait.init()
    if launch_environment.under_launcher():
        os.environ[_TAKEN_PLACE] = f"{os.getpid()} {place}"
    return group


def Init() -> None:
    Init_thread()


def _rc(name: str, default: object) -> object:
    return getattr(getattr(sys.modules.get("mpi4py"), "rc", None), name, default)


def start_unless_put_off() -> None:
    refusals = ("0", "no", "off", "false")
    if os.environ.get("MPI4PY_RC_INITIALIZE", str(_rc("initialize", True))).lower() not in refusals:
        Init()


def _end(pid: int) -> None:
    """Libraries clean up when `COMM_SELF` loses its attributes. plait then closes the groups."""
    if os.getpid() != pid or not COMM_SELF:
        return
    if Process.abort_status:
        context.abort(Process.abort_status)
    COMM_SELF._delete_attributes()
    Receive.release_ended()


def abort_at_exit(status: int) -> None:
    Process.abort_status = status


def Finalize() -> None:
    world = context.world()
    _end(os.getpid())
    COMM_WORLD.Barrier()
    for comm in COMM_WORLD, COMM_SELF:
        comm._refer_to(None)
    Process.world, Process.is_finalized = None, True
    world.close()


def Is_initialized() -> bool:
    return Process.world is not None or Process.is_finalized


def Is_finalized() -> bool:
    return Process.is_finalized


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.get_ident() == Process.thread


def Get_processor_name() -> str:
    return socket.gethostname()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Get_version() -> tuple[int, int]:
    return constants.VERSION, constants.SUBVERSION


def Get_library_version() -> str:
    return f"plait {plait.__version__}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "plait", tuple(int(part) for part in plait.__version__.split(".")[:3])


def Attach_buffer(buf: Any) -> None:
    """A buffered send makes a copy of its own, so any size will do."""
    if _attached:
        raise invalid(ERR_BUFFER, "a buffer is attached already")
    _attached.append(buf)


def Detach_buffer() -> Any:
    return _attached.pop() if _attached else None
