"""Meeting under `mpiexec`: MPI carries one broadcast, which says where rank 0 listens."""

from __future__ import annotations

import os
import time
from typing import Any

from plait import hosts, interfaces
from plait.errors import Timeout, UsageError
from plait.extras import how_to_install
from plait.launch import addresses, rendezvous, wire
from plait.launch.roster import Applicant, Table

_INVITATION_BYTES = 4096
_MAX_ADDRESSES = 32
_WAY_OUT = "or set MASTER_ADDR and MASTER_PORT, and plait needs no MPI"


def meet(applicant: Applicant, size: int, own_address: str, *, one_machine: bool) -> Table:
    """`own_address` is that of the interface that the user named, if any."""
    world, here = _world(applicant.rank, size), repr(hosts.this_host()).encode()
    if applicant.rank == 0:
        with rendezvous.listen_anywhere(one_machine=one_machine) as listener:
            outside = [a.ip for a in interfaces.addresses() if not interfaces.is_loopback(a.ip)]
            offered = [own_address] if own_address else outside[:_MAX_ADDRESSES]
            port, secret = listener.getsockname()[1], os.urandom(32).hex()
            _broadcast(world, wire.pack(port, secret, here, *offered), applicant.deadline)
            applicant.secret = applicant.secret or secret
            return rendezvous.preside(applicant, listener, addresses.LOOPBACK)
    their_port, their_secret, there, *ips = wire.unpack(_broadcast(world, b"", applicant.deadline))
    applicant.secret = applicant.secret or their_secret.decode()
    masters = [addresses.LOOPBACK] if there == here or not ips else [ip.decode() for ip in ips]
    return rendezvous.attend(applicant, masters, [int(their_port)])


def _world(rank: int, size: int) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"under mpiexec, plait.init needs mpi4py ({error}): "
            f"{how_to_install('mpi4py', 'mpi')}, {_WAY_OUT}"
        ) from None
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise UsageError(f"under mpiexec, plait.init needs MPI to be initialized, {_WAY_OUT}")
    if (seen := (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)) != (rank, size):
        raise UsageError(
            f"mpiexec started rank {rank} of {size}, but mpi4py sees rank {seen[0]} of {seen[1]}: "
            f"use the mpiexec of the library that it loads ({MPI.get_vendor()[0]}), {_WAY_OUT}"
        )
    return MPI.COMM_WORLD


def _broadcast(world: Any, message: bytes, deadline: float) -> bytes:
    """Polled, because MPI's own waits know neither a timeout nor Ctrl-C."""
    buffer = bytearray(wire.pack(message).ljust(_INVITATION_BYTES, b"\0"))
    request, started = world.Ibcast(buffer, root=0), time.monotonic()
    while not request.Test():
        if (now := time.monotonic()) >= deadline:
            raise Timeout(
                f"init: rank 0's address did not come by MPI in {now - started:.1f} s", [0]
            )
        time.sleep(min((now - started) / 10, 0.05))
    (length,) = wire.LENGTH.unpack_from(buffer)
    return bytes(buffer[wire.LENGTH.size :][:length])
