"""Direct algorithms: data goes straight to the rank that needs it.

Each rank sends everything before it receives, starting from its neighbour so that no rank is
everyone's first peer. A reduction is one step over all inputs in rank order, so it rounds once.
The forms in two rounds give each rank one chunk to look after, and so move far less data.
"""

from __future__ import annotations

from plait.algorithms import samples
from plait.algorithms.algorithm import TO_ALL, Algorithm
from plait.schedule import Builder
from plait.schedule.spans import Span

# The second round has its own channel, because the first round's message may still fill channel 0.
_SECOND_ROUND = 1


def allreduce(p: Builder) -> None:
    p.send(p.input, p.others())
    p.reduce(*_in_rank_order(p, p.input, p.size), into=p.output)


def reduce(p: Builder) -> None:
    if p.rank == p.root:
        p.reduce(*_in_rank_order(p, p.input, p.size), into=p.output)
    else:
        p.send(p.input, p.root)


def scan(p: Builder) -> None:
    p.send(p.input, range(p.rank + 1, p.size))
    p.reduce(*_in_rank_order(p, p.input, p.rank + 1), into=p.output)


def broadcast(p: Builder) -> None:
    if p.rank == p.root:
        p.send(p.input, p.others())
        p.copy(p.input, p.output)
    else:
        p.recv(p.root, p.output)


def allgather(p: Builder) -> None:
    p.copy(p.input, p.output[p.rank], to=p.others())
    _collect(p)


def allgather_apart(p: Builder) -> None:
    """Peers read a long input faster from memory than from the cache of a rank that copies it."""
    p.copy(p.input, p.output[p.rank])
    p.phase()
    p.send(p.input, p.others())
    _collect(p)


def gather(p: Builder) -> None:
    if p.rank == p.root:
        p.copy(p.input, p.output[p.rank])
        _collect(p)
    else:
        p.send(p.input, p.root)


def reduce_scatter(p: Builder) -> None:
    _deal(p)
    p.reduce(*_in_rank_order(p, p.input[p.rank], p.size), into=p.output)


def scatter(p: Builder) -> None:
    if p.rank == p.root:
        _deal(p)
        p.copy(p.input[p.rank], p.output)
    else:
        p.recv(p.root, p.output)


def alltoall(p: Builder) -> None:
    _deal(p)
    p.copy(p.input[p.rank], p.output[p.rank])
    _collect(p)


def barrier(p: Builder) -> None:
    p.signal(p.others())
    p.wait(p.others())


def allreduce_in_two(p: Builder) -> None:
    p.cut(p.size)
    _deal(p)
    operands = _in_rank_order(p, p.input[p.rank], p.size)
    p.reduce(*operands, into=p.output[p.rank], to=p.others(_SECOND_ROUND))
    _collect(p, _SECOND_ROUND)


def reduce_in_two(p: Builder) -> None:
    p.cut(p.size)
    _deal(p)
    operands = _in_rank_order(p, p.input[p.rank], p.size)
    if p.rank == p.root:
        p.reduce(*operands, into=p.output[p.rank])
        _collect(p, _SECOND_ROUND)
    else:
        p.reduce(*operands, to=p.peer(p.root, _SECOND_ROUND))


def broadcast_in_two(p: Builder) -> None:
    p.cut(p.size)
    receivers = [peer for peer in p.others(_SECOND_ROUND) if peer.rank != p.root]
    if p.rank == p.root:
        _deal(p)
        p.send(p.input[p.rank], receivers)
        for i in p.repeat(p.size):
            p.copy(p.input[i], p.output[i])
    else:
        p.recv(p.root, p.output[p.rank], to=receivers)
        _collect(p, _SECOND_ROUND)


def _deal(p: Builder) -> None:
    """Send every other rank the input chunk with its number."""
    for i in p.repeat(p.size - 1):
        peer = p.rank + 1 + i
        p.send(p.input[peer], peer)


def _collect(p: Builder, channel: int = 0) -> None:
    """Receive from every other rank the output chunk with its number."""
    for i in p.repeat(p.size - 1):
        peer = p.rank - 1 - i
        p.recv(p.peer(peer, channel), p.output[peer])


def _in_rank_order(p: Builder, own: Span, count: int) -> list[Span | int]:
    return [own if rank == p.rank else rank for rank in range(count)]


_READ_IN_PLACE = TO_ALL._replace(reads_in_place=True)
ALGORITHMS = (
    Algorithm(
        "allreduce",
        "direct",
        allreduce,
        rounds_once=True,
        overwrites_sent="in place",
        traits=TO_ALL,
    ),
    Algorithm("allreduce", "direct2", allreduce_in_two, rounds_once=True, traits=TO_ALL),
    Algorithm("reduce", "direct", reduce, rounds_once=True, sample=samples.star, traits=TO_ALL),
    Algorithm(
        "reduce",
        "direct2",
        reduce_in_two,
        rounds_once=True,
        all_to_all=True,
        sample=samples.pair,
        traits=TO_ALL,
    ),
    Algorithm(
        "scan",
        "direct",
        scan,
        rounds_once=True,
        overwrites_sent="in place",
        sample=samples.ends,
        traits=TO_ALL,
    ),
    Algorithm("broadcast", "direct", broadcast, sample=samples.star, traits=TO_ALL),
    Algorithm("broadcast", "direct2", broadcast_in_two, sample=samples.pair, traits=TO_ALL),
    Algorithm("allgather", "direct", allgather, traits=TO_ALL),
    Algorithm("allgather", "apart", allgather_apart, traits=_READ_IN_PLACE),
    Algorithm("gather", "direct", gather, sample=samples.star, traits=TO_ALL),
    Algorithm("reduce_scatter", "direct", reduce_scatter, rounds_once=True, traits=TO_ALL),
    Algorithm("scatter", "direct", scatter, sample=samples.star, traits=TO_ALL),
    Algorithm("alltoall", "direct", alltoall, traits=TO_ALL),
    Algorithm("barrier", "direct", barrier, traits=TO_ALL),
)
