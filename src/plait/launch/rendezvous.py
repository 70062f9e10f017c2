"""plait's own rendezvous: rank 0 listens on the master's port until all ranks have come.

    rank 0: greeting    rank r: hello    rank 0: admitted or refused, news ... verdict

The greeting names a Unix socket of rank 0's. A rank that can reach it is on the same host, and says
its hello there, where the kernel tells each side who the other is. Any other rank goes on under
TLS, and needs a secret for that: the job's, or else the user's key file.

Rank 0 closes its listeners before it sends the verdict, so the next `init` cannot meet this one. A
second claim to a rank that comes after that finds nobody, and times out.
"""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import UsageError
from plait.launch import addresses, wire
from plait.launch.reception import Reception
from plait.launch.roster import Applicant, Table
from plait.launch.visitor import Visitor, refuse_if_exhausted
from plait.utils.interfaces import family, is_loopback


class Venue(NamedTuple):
    host: str
    ports: Sequence[int]
    """Rank 0 takes the first that is free, and the others try them all."""
    one_machine: bool = False
    job: str = ""
    """It tells this job's rank 0 from another's that has taken one of the ports."""
    several_machines: bool = False


def meet(applicant: Applicant, venue: Venue) -> Table:
    host, ports, one_machine, job, several_machines = venue
    rank = applicant.rank
    masters = addresses.resolve(host, applicant.deadline, one_machine=one_machine, rank=rank)
    is_name = not (one_machine or host == "localhost" or addresses.is_numeric(host))
    if rank != 0:
        return Visitor(applicant, job).attend(masters, ports, host if is_name else "")
    # Many systems resolve their own name to loopback, and other hosts resolve it otherwise.
    ambiguous = is_name or several_machines or (host in addresses.WILDCARDS and not one_machine)
    for port in ports:
        with contextlib.ExitStack() as stack:
            try:
                listeners, master = _listen(stack, masters, port, distrust_loopback=ambiguous)
            except OSError as error:
                refuse_if_exhausted(error, rank)
                obstacle = error
            else:
                return Reception(applicant, listeners, master, job).run()
        # If another rank 0 holds the port, let it tell everybody that there are two.
        if obstacle.errno == errno.EADDRINUSE and (
            table := _visit_rival(applicant, masters[0], port, job)
        ):
            return table
    raise UsageError(
        f"init: rank 0 cannot listen on {host} port {', '.join(map(str, ports))}: "
        f"{obstacle.strerror}; "
        "choose another MASTER_PORT, or pass the store that holds this one as store="
    )


def _visit_rival(applicant: Applicant, master: str, port: int, job: str) -> Table | None:
    try:
        return Visitor(applicant, job).visit(master, port, answer_seconds=1.0)
    except (OSError, EOFError, wire.Malformed):
        return None


def listen_anywhere(*, one_machine: bool) -> socket.socket:
    """On a port of the system's choosing."""
    return _server(addresses.LOOPBACK if one_machine else _every_address(), 0)


def _every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _listen(
    stack: contextlib.ExitStack, masters: list[str], port: int, *, distrust_loopback: bool
) -> tuple[list[socket.socket], str]:
    """On each of the master's addresses that is this host's: a peer may have only IPv4, or IPv6."""
    listeners = {}
    for master in masters:
        if not (distrust_loopback and is_loopback(master)):
            try:
                listeners[master] = stack.enter_context(_server(master, port))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL):
                    raise
    if listeners:
        return list(listeners.values()), next(iter(listeners))
    # The others' address for this host is unknown, or is translated on the way.
    return [stack.enter_context(_server(_every_address(), port))], masters[0]


def _server(address: str, port: int) -> socket.socket:
    return socket.create_server(
        (address, port),
        family=family(address),
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=address == "::",
    )
