"""Multicast: a root sends once to the first rank of every other host, which shares it at home.

An allgather is a broadcast from every rank, several at once. Each receiver's buffer is divided
among the roots, so a large group's take turns, a phase each, when the receivers are ready.
"""

from __future__ import annotations

from plait.algorithms.algorithm import TO_ALL, Algorithm
from plait.algorithms.placement import members_of
from plait.algorithms.samples import Sample
from plait.schedule import Builder
from plait.schedule.spans import Span

CHANNEL = 254
"""The engine multicasts what these algorithms send on it."""
ROOTS_AT_ONCE = 8

_READY = 253


def broadcast(p: Builder) -> None:
    _spread(p, p.root, p.output, 0)


def allgather(p: Builder) -> None:
    leaders = [members[0] for members in members_of(p.hosts)]
    for first in range(0, p.size, ROOTS_AT_ONCE):
        roots = range(first, min(first + ROOTS_AT_ONCE, p.size))
        if first:
            p.phase()
        if first and p.rank in leaders:
            p.signal(p.peer(root, _READY) for root in roots if p.hosts[root] != p.hosts[p.rank])
        # A lane for each root, so that one root's lost datagrams hold up no other's.
        for lane, root in enumerate(sorted(roots, key=lambda root: root != p.rank)):
            p.lane(lane)
            if first and root == p.rank:
                p.wait(p.peer(leader, _READY) for leader in _listeners(p, root))
            _spread(p, root, p.output[root], root - first)


def sample(hosts: tuple[int, ...]) -> Sample:
    """The first host's leader and the last's."""
    return Sample(sorted({0, members_of(hosts)[-1][0]}), "idle", others_are_ahead=True)


def _spread(p: Builder, root: int, into: Span, home_channel: int) -> None:
    host = members_of(p.hosts)[p.hosts[p.rank]]
    mates = [p.peer(rank, home_channel) for rank in host if rank != p.rank]
    if p.rank == root:
        listeners = [p.peer(rank, CHANNEL) for rank in _listeners(p, root)]
        p.copy(p.input, into, to=listeners + mates)
    elif root in host:
        p.recv(p.peer(root, home_channel), into)
    elif p.rank == host[0]:
        p.recv(p.peer(root, CHANNEL), into, to=mates)
    else:
        p.recv(p.peer(host[0], home_channel), into)


def _listeners(p: Builder, root: int) -> list[int]:
    return [members[0] for host, members in enumerate(members_of(p.hosts)) if host != p.hosts[root]]


_TRAITS = TO_ALL._replace(multicasts=True)
ALGORITHMS = (
    Algorithm("broadcast", "multicast", broadcast, sample=sample, by_host=True, traits=_TRAITS),
    Algorithm("allgather", "multicast", allgather, sample=sample, by_host=True, traits=_TRAITS),
)
