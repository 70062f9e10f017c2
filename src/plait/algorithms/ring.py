"""Rings: each chunk makes size - 1 hops to the right, and each rank talks to its neighbours only.

They move the least data possible, in a number of steps that grows with the group.
"""

from __future__ import annotations

from collections.abc import Iterator

from plait.algorithms.algorithm import ALONG_A_RING, Algorithm
from plait.schedule import Builder
from plait.schedule.spans import Index
from plait.schedule.steps import Peer


def allreduce(p: Builder) -> None:
    if p.size == 1:
        p.copy(p.input, p.output)
        return
    p.cut(p.size)
    turn = p.size - 1
    _reduce_round(p)
    p.reduce(_left(p, turn), p.input[p.rank], into=p.output[p.rank], to=_right(p, turn))
    _gather_round(p, turn)


def allgather(p: Builder) -> None:
    if p.size == 1:
        p.copy(p.input, p.output)
        return
    p.copy(p.input, p.output[p.rank], to=_right(p, 0))
    _gather_round(p, 0)


def reduce_scatter(p: Builder) -> None:
    if p.size == 1:
        p.copy(p.input, p.output)
        return
    _reduce_round(p)
    p.reduce(_left(p, p.size - 1), p.input[p.rank], into=p.output)


def _reduce_round(p: Builder) -> None:
    """Pass partial results on, until the one for this rank's chunk is on its way here."""
    p.send(p.input[p.rank - 1], _right(p, 0))
    for hops, left, right in _relays(p, 0):
        p.reduce(left, p.input[p.rank - 1 - hops], to=right)


def _gather_round(p: Builder, start: int) -> None:
    """Store and pass on the chunks that the other ranks sent in step ``start``."""
    for hops, left, right in _relays(p, start):
        p.recv(left, p.output[p.rank - hops], to=right)
    p.recv(_left(p, start + p.size - 1), p.output[p.rank + 1])


def _relays(p: Builder, start: int) -> Iterator[tuple[int | Index, Peer, Peer]]:
    """For each of the size - 2 steps after ``start``: the hops made so far, and the neighbours."""
    for pair in p.repeat((p.size - 2) // 2):
        for hops in (1, 2):
            yield hops + 2 * pair, _left(p, start + hops), _right(p, start + hops)
    if p.size % 2:
        hops = p.size - 2
        yield hops, _left(p, start + hops), _right(p, start + hops)


# Steps alternate between two channels. A fused step needs room to send before it receives, and on
# one channel every rank would be waiting for the next to make that room.
def _left(p: Builder, step: int) -> Peer:
    return p.peer(p.rank - 1, (step - 1) % 2)


def _right(p: Builder, step: int) -> Peer:
    return p.peer(p.rank + 1, step % 2)


ALGORITHMS = (
    Algorithm("allreduce", "ring", allreduce, traits=ALONG_A_RING),
    Algorithm("allgather", "ring", allgather, traits=ALONG_A_RING),
    Algorithm("reduce_scatter", "ring", reduce_scatter, traits=ALONG_A_RING),
)
