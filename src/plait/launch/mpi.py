"""Meeting under `mpiexec`: MPI carries one broadcast, which says where rank 0 listens."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from plait.errors import Timeout, UsageError
from plait.launch import addresses, rendezvous, wire
from plait.launch.launchers import ALONE, Launcher, text
from plait.launch.reception import Reception
from plait.launch.reminder import Reminder
from plait.launch.roster import Applicant, Table
from plait.launch.visitor import Visitor
from plait.runtime import hosts
from plait.utils import interfaces
from plait.utils.extras import how_to_install

_INVITATION_BYTES = 4096
_MAX_ADDRESSES = 32
_WAY_OUT = "or set MASTER_ADDR and MASTER_PORT, and plait needs no MPI"
_SIZELESS_WAY_OUT = (
    f"or set WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and plait needs no MPI; or set {ALONE}"
)
_WARN_UNLESS_DISMISSED = """
import select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""
_DESCRIBE_LIBRARY = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.Get_library_version())
"""


def size_of_world(launcher: Launcher, rank: int, deadline: float) -> int:
    """Under a launcher that tells only MPI how many ranks it has started."""
    if "mpi4py.MPI" not in sys.modules and not _speaks_to_launcher():
        raise UsageError(
            f"{launcher.name} started rank {rank} but gave no size, and mpi4py cannot ask it by "
            f"PMIx: build mpi4py with this launcher's MPI, {_SIZELESS_WAY_OUT}"
        )
    mpi = _start(launcher, rank, deadline, _SIZELESS_WAY_OUT)
    world = mpi.COMM_WORLD
    # A library that does not know the launcher starts a world of one. MPICH and its kin then have
    # no number for the application, but Open MPI does not show the difference.
    may_be_cut_off = world.size == 1 and (
        text(launcher.local_size) not in ("", "1")
        or world.Get_attr(mpi.APPNUM) is None
        or "Open MPI" in mpi.Get_library_version()
    )
    if may_be_cut_off or world.rank != rank:
        raise _foreign(mpi, f"{launcher.name} started rank {rank}", _SIZELESS_WAY_OUT)
    return int(world.size)


def _speaks_to_launcher() -> bool:
    """False where starting MPI would end the process, as PMIx is offered and cannot be used."""
    if not text("PMIX_RANK") or text("PMI_FD") or text("PMI_PORT"):
        return True
    if not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
        return False
    command = [sys.executable, "-c", _DESCRIBE_LIBRARY]
    library = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).stdout.lower()
    return not library.startswith(b"mpich") or b"pmix" in library


def meet(
    applicant: Applicant, launcher: Launcher, size: int, own_address: str, *, one_machine: bool
) -> Table:
    """`own_address` is that of the interface that the user named, if any."""
    if not text(launcher.size):
        size_of_world(launcher, applicant.rank, applicant.deadline)
    mpi = _start(launcher, applicant.rank, applicant.deadline, _WAY_OUT)
    world, here = mpi.COMM_WORLD, repr(hosts.this_host()).encode()
    if (world.size, world.rank) != (size, applicant.rank):
        raise _foreign(mpi, f"{launcher.name} started rank {applicant.rank} of {size}", _WAY_OUT)
    if applicant.rank == 0:
        with rendezvous.listen_anywhere(one_machine=one_machine) as listener:
            outside = [a.ip for a in interfaces.addresses() if not interfaces.is_loopback(a.ip)]
            offered = [own_address] if own_address else outside[:_MAX_ADDRESSES]
            port, secret = listener.getsockname()[1], os.urandom(32).hex()
            _broadcast(world, wire.pack(port, secret, here, *offered), applicant)
            applicant.secret = applicant.secret or secret
            return Reception(applicant, [listener], addresses.LOOPBACK).run()
    their_port, their_secret, there, *ips = wire.unpack(_broadcast(world, b"", applicant))
    applicant.secret = applicant.secret or their_secret.decode()
    is_local = one_machine or there == here
    masters = [addresses.LOOPBACK] if is_local or not ips else [ip.decode() for ip in ips]
    return Visitor(applicant).attend(masters, [int(their_port)])


def _start(launcher: Launcher, rank: int, deadline: float, way_out: str) -> Any:
    try:
        with _reminding(Reminder(rank, deadline)):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"under {launcher.name}, plait.init needs mpi4py ({error}): "
            f"{how_to_install('mpi4py', 'mpi')}, {way_out}"
        ) from None
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise UsageError(f"under {launcher.name}, plait.init needs MPI initialized, {way_out}")
    return MPI


@contextlib.contextmanager
def _reminding(reminder: Reminder) -> Iterator[None]:
    """MPI's start waits for all ranks and holds the GIL, so the warning needs a process."""
    with contextlib.ExitStack() as stack:
        if "mpi4py.MPI" not in sys.modules:
            awaited = "MPI to start, which needs every rank to call plait.init or import mpi4py"
            arguments = str(reminder.delay), reminder.warning(awaited, reminder.delay)
            command = [sys.executable, "-I", "-S", "-c", _WARN_UNLESS_DISMISSED, *arguments]
            with contextlib.suppress(OSError):
                child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
                # MPI may fork a daemon, which would keep the pipe open.
                stack.enter_context(child)
                stack.callback(child.kill)
        yield


def _foreign(mpi: Any, started: str, way_out: str) -> UsageError:
    rank, size = mpi.Comm.Get_rank(mpi.COMM_WORLD), mpi.Comm.Get_size(mpi.COMM_WORLD)
    return UsageError(
        f"{started}, but mpi4py sees rank {rank} of {size}: "
        f"use the mpiexec of the library that it loads ({mpi.get_vendor()[0]}), {way_out}"
    )


def _broadcast(world: Any, message: bytes, applicant: Applicant) -> bytes:
    """Polled, because MPI's own waits know neither a timeout nor Ctrl-C."""
    buffer = bytearray(wire.pack(message).ljust(_INVITATION_BYTES, b"\0"))
    request, started = world.Ibcast(buffer, root=0), time.monotonic()
    reminder = Reminder(applicant.rank, applicant.deadline)
    while not request.Test():
        reminder.waiting_for("rank 0's address to come by MPI" if applicant.rank else "the others")
        if (now := time.monotonic()) >= applicant.deadline:
            raise Timeout(
                f"init: rank 0's address did not come by MPI in {now - started:.1f} s", [0]
            )
        time.sleep(min((now - started) / 10, 0.05))
    (length,) = wire.LENGTH.unpack_from(buffer)
    return bytes(buffer[wire.LENGTH.size :][:length])
