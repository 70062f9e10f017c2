"""Meeting under `mpiexec`: MPI says where rank 0 listens, and brings a secret for the rendezvous.

MPI's traffic between hosts is in the clear, so there the secret travels under TLS to each rank.
"""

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
from plait.launch.roster import Applicant, Table, corruption
from plait.launch.visitor import Visitor
from plait.runtime import hosts, keys
from plait.runtime.channel import LENGTH
from plait.utils import interfaces
from plait.utils.extras import how_to_install

_SLOT_BYTES = 4096  # for one rank's message
_MAX_ADDRESSES = 32
_TLS_TURNS = 3  # one is needed only if the hosts prefer different curves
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
            secret = "" if applicant.secret else keys.fresh().hex()
            is_sent_apart = bool(secret) and not one_machine
            shown, port = secret * one_machine, listener.getsockname()[1]
            invitation = wire.pack(port, shown, int(is_sent_apart), here, *offered)
            _broadcast(world, invitation, applicant)
            if is_sent_apart:
                _send_secret(world, secret, applicant)
            applicant.secret = applicant.secret or secret
            return Reception(applicant, [listener], addresses.LOOPBACK).run()
    their_port, told, comes_apart, there, *ips = wire.unpack(_broadcast(world, b"", applicant))
    if int(comes_apart):
        told = _receive_secret(world, applicant)
    applicant.secret = applicant.secret or told.decode()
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


def _send_secret(world: Any, secret: str, applicant: Applicant) -> None:
    sessions = [wire.server(str) for _ in range(1, world.size)]
    for message in [b""] * (_TLS_TURNS - 1) + [secret.encode()]:
        for session, records in zip(sessions, _gather(world, b"", applicant)[1:], strict=True):
            session.decrypt(records)
        answers = [each.encrypt(message * each.is_established) for each in sessions]
        _scatter(world, [b"", *answers], applicant)


def _receive_secret(world: Any, applicant: Applicant) -> bytes:
    session = wire.client("")
    for _ in range(_TLS_TURNS):
        _gather(world, session.encrypt(b""), applicant)
        secret = session.decrypt(_scatter(world, [], applicant))
    if not secret:
        raise corruption(applicant.rank, "by MPI")
    return secret


def _broadcast(world: Any, message: bytes, applicant: Applicant) -> bytes:
    slot = _slots([message])
    _wait(world.Ibcast(slot, root=0), applicant)
    return _messages(slot)[0]


def _gather(world: Any, message: bytes, applicant: Applicant) -> list[bytes]:
    own, every = _slots([message]), _slots([b""] * (1 if applicant.rank else world.size))
    _wait(world.Igather(own, every, root=0), applicant)
    return _messages(every)


def _scatter(world: Any, messages: list[bytes], applicant: Applicant) -> bytes:
    own, every = _slots([b""]), _slots(messages)
    _wait(world.Iscatter(every, own, root=0), applicant)
    return _messages(own)[0]


def _slots(messages: list[bytes]) -> bytearray:
    return bytearray().join(wire.pack(message).ljust(_SLOT_BYTES, b"\0") for message in messages)


def _messages(slots: bytearray) -> list[bytes]:
    every = (slots[start : start + _SLOT_BYTES] for start in range(0, len(slots), _SLOT_BYTES))
    return [bytes(slot[LENGTH.size :][: LENGTH.unpack_from(slot)[0]]) for slot in every]


def _wait(request: Any, applicant: Applicant) -> None:
    """Polled, because MPI's own waits know neither a timeout nor Ctrl-C."""
    started, reminder = time.monotonic(), Reminder(applicant.rank, applicant.deadline)
    while not request.Test():
        reminder.waiting_for("rank 0's address to come by MPI" if applicant.rank else "the others")
        if (now := time.monotonic()) >= applicant.deadline:
            waited = f"by MPI in {now - started:.1f} s"
            if applicant.rank:
                raise Timeout(f"init: rank 0's address and secret did not come {waited}", [0])
            raise Timeout(f"init: not all ranks answered rank 0 {waited}", [])
        time.sleep(min((now - started) / 10, 0.05))
