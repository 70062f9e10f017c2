"""Adasum by vector halving and distance doubling, for any number of ranks.

A partial result is spread over a party of ranks, each chunk on one owner. When two parties merge,
each chunk goes to one of its two owners, who measures it. The new owners add up their dot products,
and blend in the next phase. At the end the finished chunks go back the way that they came.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from plait.algorithms.hypercube import cube_size, guests_of
from plait.algorithms.placement import members_of
from plait.schedule import Builder, Schedule
from plait.schedule.adasum import Adasum
from plait.schedule.agreement import distances
from plait.schedule.spans import Span
from plait.schedule.steps import Action, Program

ZERO_COPY = ZERO_COPY_IN_PLACE = True
"""As in a `Proof`, for every operator and group. The tests hold them to the proofs."""

_PRODUCTS_CHANNEL = 1

Owners = list[int]


class _Merge(NamedTuple):
    """The owner of each chunk in the first party, in the second, and afterwards."""

    first: Owners
    second: Owners
    after: Owners

    def traffic(self, rank: int) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """The chunks that a rank gives to each peer, and those that it takes from each."""
        given, taken = defaultdict(list), defaultdict(list)
        for chunk, (first, second, owner) in enumerate(zip(*self, strict=True)):
            giver = second if owner == first else first
            if giver == rank:
                given[owner].append(chunk)
            elif owner == rank:
                taken[giver].append(chunk)
        return given, taken


def definition(op: str, hosts: Sequence[int]) -> Adasum:
    return Adasum(op, members_of(tuple(hosts)))


def schedule(size: int, op: str = "adasum", *, hosts: Sequence[int] = ()) -> Schedule:
    """What `allreduce(op=op)` runs. `hosts` numbers each rank's host as a `Topology` does.

    Each level of the tree rounds to the dtype. Over hosts, the two-level forms take the same tree,
    in the order of the hosts' first ranks. On 2, 4, 8, ... ranks the working buffer is half the
    data's size; for "ring_adasum" it is the whole.
    """
    operator = definition(op, hosts or range(size))
    return Schedule(op, operator, (program(operator, rank) for rank in range(size)))


def count_chunks(operator: Adasum) -> int:
    return _rails(operator) << len(distances(len(operator.members)))


def _rails(operator: Adasum) -> int:
    """The ranks of a host that can own chunks side by side."""
    return 1 if operator.name == "ring_adasum" else max(map(len, operator.members))


def program(operator: Adasum, rank: int) -> Program:
    p = Builder(operator, rank, operator.size)
    p.cut(chunks := count_chunks(operator))
    host, mates = next((h, ranks) for h, ranks in enumerate(operator.members) if rank in ranks)
    writer = _Writer(p)
    if operator.size == 1:
        p.copy(p.input, p.output)
    is_ring = operator.name == "ring_adasum"

    @functools.cache
    def owners(first: int, count: int) -> Owners:
        """Once `count` hosts from `first` have merged."""
        ranks = operator.members[first]
        if count == 1:
            spread = range(chunks)
            return [
                ranks[-1 if is_ring else chunk % _rails(operator) % len(ranks)] for chunk in spread
            ]
        merged = merge(first, count // 2)
        return merged.after if merged else owners(first, count // 2)

    def merge(first: int, distance: int) -> _Merge | None:
        if first + distance >= len(operator.members):
            return None
        pair, run = (
            (owners(first, distance), owners(first + distance, distance)),
            chunks // distance // 2,
        )
        return _Merge(*pair, [pair[chunk // run % 2][chunk] for chunk in range(chunks)])

    merges: list[_Merge | None] = []
    for turn in range(1, max(map(len, operator.members)) if is_ring else 0):
        ends = [[mate] * chunks for mate in mates[turn - 1 : turn + 1]]
        merges.append(_Merge(ends[0], ends[1], ends[1]) if len(ends) == 2 else None)
    merges += (merge(host - host % (2 * d), d) for d in distances(len(operator.members)))

    adds_first = len(mates) > 1 and not is_ring
    if adds_first:
        writer.add_up(mates, owners(host, 1), operator.name == "avg_adasum")
    for each in merges:
        writer.merge(each)
    for each in filter(None, reversed(merges)):
        given, taken = each.traffic(rank)
        writer.deal(taken, given)
    if adds_first:
        writer.share_out(mates, owners(host, 1))
    return p.program()


class _Writer:
    def __init__(self, p: Builder) -> None:
        self._p = p
        self._partial = p.input
        """Where this rank has the chunks that it owns."""

    def _chunks(self, span: Span, numbers: Sequence[int]) -> Span:
        return self._p.join(span[number] for number in numbers)

    def _by_owner(self, mates: Sequence[int], owners: Owners) -> dict[int, list[int]]:
        return {mate: [n for n, owner in enumerate(owners) if owner == mate] for mate in mates}

    def add_up(self, mates: Sequence[int], owners: Owners, averages: bool) -> None:
        p, shares = self._p, self._by_owner(mates, owners)
        own = shares.pop(p.rank)
        for mate, chunks in shares.items():
            p.send(self._chunks(p.input, chunks), mate)
        operands = (self._chunks(p.input, own) if mate == p.rank else mate for mate in mates)
        action = Action.AVERAGE if averages else Action.REDUCE
        p.reduce(*operands, into=self._chunks(p.output, own), action=action)
        self._partial = p.output

    def share_out(self, mates: Sequence[int], owners: Owners) -> None:
        p, shares = self._p, self._by_owner(mates, owners)
        p.send(self._chunks(p.output, shares.pop(p.rank)), list(shares))
        self.deal({}, shares)

    def deal(self, sent: dict[int, list[int]], received: dict[int, list[int]]) -> None:
        p = self._p
        for peer, chunks in sent.items():
            p.send(self._chunks(p.output, chunks), peer)
        for peer, chunks in received.items():
            p.recv(peer, self._chunks(p.output, chunks))

    def merge(self, merge: _Merge | None) -> None:
        """It ends the phase, and blends at the start of the next."""
        p = self._p
        given, taken = merge.traffic(p.rank) if merge else ({}, {})
        order = 1 if merge and p.rank in merge.first else -1
        for peer, chunks in given.items():
            p.send(self._chunks(self._partial, chunks), peer)
        blends = []
        for peer, chunks in taken.items():
            own = self._chunks(self._partial, chunks)
            kept = p.scratch(own)
            p.reduce(*(own, peer)[::order], into=kept, action=Action.MEASURE)
            blends.append(((own, kept)[::order], self._chunks(p.output, chunks)))
        p.phase()
        if merge and taken:
            self._settle(sorted(set(merge.after)))
            self._partial = p.output
        for operands, into in blends:
            p.reduce(*operands, into=into, action=Action.BLEND)

    def _settle(self, party: list[int]) -> None:
        """Recursive doubling on the dot products."""
        p, place, cube = self._p, party.index(self._p.rank), cube_size(len(party))
        peers = [p.peer(rank, _PRODUCTS_CHANNEL) for rank in party]
        if place >= cube:
            p.signal(peers[place - cube], Action.SHARE)
            p.settle(peers[place - cube])
            return
        guests = [peers[guest] for guest in guests_of(place, len(party))]
        p.wait(guests, Action.SHARE)
        for distance in distances(cube):
            p.signal(peers[place ^ distance], Action.SHARE)
            p.wait(peers[place ^ distance], Action.SHARE)
        p.signal(guests, Action.SHARE)
        p.settle()
