"""Two levels: the hosts run a flat algorithm as if each were one rank.

One rank of a host takes that algorithm's steps. Where a step reads the input, the rank reduces its
whole host's; where it writes the output, the rank passes it to its whole host. So each byte crosses
the wire once a host. The flat algorithm must read a chunk of input once, and write each once.

To spread the work, the data is dealt out to rails, each of which runs the flat algorithm by itself,
in a lane of its own and with its own rank of each host.

One step adds a host's inputs to what came from other hosts, so a bfloat16 sum rounds once at each
host that it passes, where a flat ring rounds at every rank.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait.algorithms import chain, ring, tree
from plait.algorithms.algorithm import Algorithm, Traits
from plait.algorithms.placement import is_even, members_of
from plait.algorithms.samples import Sample
from plait.errors import UsageError
from plait.schedule import Builder
from plait.schedule.collectives import collective_named
from plait.schedule.spans import Index, Span
from plait.schedule.steps import Buffer, Chunks, Peer, Repeat, Step

_INWARD, _OUTWARD = 0, 1  # channels within a host; a flat algorithm uses no others either
_MAX_RAILS = 8
_MAX_RAILS_A_RANK = 127
_ALL_HOSTS_UP_TO = 8


def fits(hosts: tuple[int, ...]) -> bool:
    """A rank of a small host serves several rails, and each takes channels."""
    sizes = list(map(len, members_of(hosts)))
    return max(sizes) <= _MAX_RAILS_A_RANK * min(sizes)


class TwoLevel(Algorithm):
    def __init__(self, flat: Algorithm, *, on_rails: bool = False) -> None:
        name, traits = "two_level", Traits(streams="from a host")
        if not flat.traits.follows_a_ring:
            name, traits = f"two_level_{flat.name}", Traits()
        super().__init__(flat.collective, name, self._write_rails, by_host=True, traits=traits)
        self.flat = flat
        self._on_rails = on_rails

    def sampled(self, hosts: tuple[int, ...]) -> Sample:
        if self._on_rails:
            return Sample([0], "mirrored", most_alike=self._rails(hosts))
        leaders = [members[0] for members in members_of(hosts)]
        if len(leaders) <= _ALL_HOSTS_UP_TO:
            return Sample(leaders, "idle", others_are_ahead=True)
        sample = self.flat.sampled(tuple(range(len(leaders))))
        return sample._replace(ranks=[leaders[host] for host in sample.ranks])

    def _rails(self, hosts: tuple[int, ...]) -> int:
        sizes = list(map(len, members_of(hosts)))
        if collective_named(self.collective).per_rank:
            return max(sizes)  # rail n carries the blocks of each host's rank n
        return min(*sizes, _MAX_RAILS) if self._on_rails else 1

    def _write_rails(self, p: Builder) -> None:
        members = members_of(p.hosts)
        has_blocks = bool(collective_named(self.collective).per_rank)
        if has_blocks and not fits(p.hosts):
            raise UsageError(f"{self!r} needs hosts within {_MAX_RAILS_A_RANK} times in size")
        rails = self._rails(p.hosts)
        program = self.flat.program(p.hosts[p.rank], len(members), p.hosts[p.root], bare=True)
        if not has_blocks:
            p.cut(program.chunks * rails)
        [[lane]] = program.phases
        for number in range(rails):
            p.lane(number)
            rail = _Rail(p, self.collective, number, rails)
            for item in lane:
                if not isinstance(item, Repeat):
                    rail.take(item, 0)
                    continue
                in_step = not has_blocks or is_even(p.hosts)
                for turn in p.repeat(item.times) if in_step else range(item.times):
                    for step in item.steps:
                        rail.take(step, turn)


class _Rail:
    """Writes what one rank does in one rail, for each step that its host takes."""

    def __init__(self, p: Builder, collective: str, number: int, count: int) -> None:
        self._p = p
        self._collective = collective_named(collective)
        self._number = number
        self._count = count
        self._members = members_of(p.hosts)
        self._host = self._members[p.hosts[p.rank]]
        self._server = self._server_of(p.hosts[p.rank])
        self._first_channel = 2 * (number // min(map(len, self._members)))
        self._buffers = p.input, p.output

    def take(self, step: Step, turn: int | Index) -> None:
        p, like = self._p, self._span(step.like, turn)
        if like is None:  # the block of a rank that a small host does not have
            return
        operands: list[Span | Peer] = []
        for source in step.sources:
            if isinstance(source, Peer):
                operands.append(self._across(source))
            elif (chunk := self._span(source, turn)) is not None:
                operands += self._operands(chunk, source[0].buffer)
        into = self._span(step.into, turn) if step.into else None
        is_for_host = self._collective.name not in ("reduce", "reduce_scatter")
        if p.rank == self._server:
            mates = self._mates(_OUTWARD) if into is not None and is_for_host else []
            to = [*map(self._across, step.to), *mates]
            p.reduce(*operands, into=into, to=to, like=like)
        elif into is not None and is_for_host:
            p.recv(self._peer(self._server, _OUTWARD), into)

    def _operands(self, chunk: Span, buffer: Buffer) -> Sequence[Span | Peer]:
        p = self._p
        if buffer != Buffer.INPUT or not self._collective.reduces:
            return [chunk]
        if p.rank != self._server:
            p.send(chunk, self._peer(self._server, _INWARD))
            return []
        return [chunk, *self._mates(_INWARD)]

    def _span(self, chunks: Chunks, turn: int | Index) -> Span | None:
        [(buffer, first, _, move)] = chunks
        whole, number = self._buffers[buffer], first + move * turn
        if self._collective.per_rank and buffer not in self._collective.per_rank:
            return whole if self._number < len(self._host) else None
        if not self._collective.per_rank or isinstance(number, Index):
            return whole[number * self._count + self._number]
        ranks = self._members[number % len(self._members)]
        return whole[ranks[self._number]] if self._number < len(ranks) else None

    def _server_of(self, host: int) -> int:
        if self._collective.rooted and host == self._p.hosts[self._p.root]:
            return self._p.root
        return self._members[host][self._number % len(self._members[host])]

    def _across(self, host: Peer) -> Peer:
        return self._peer(self._server_of(host.rank), host.channel)

    def _mates(self, channel: int) -> list[Peer]:
        return [self._peer(rank, channel) for rank in self._host if rank != self._server]

    def _peer(self, rank: int, channel: int) -> Peer:
        return Peer(rank, self._first_channel + channel)


ALGORITHMS = (
    *(TwoLevel(flat, on_rails=True) for flat in ring.ALGORITHMS),
    *(TwoLevel(flat) for flat in chain.ALGORITHMS if flat.traits.follows_a_ring),
    *(TwoLevel(flat) for flat in tree.ALGORITHMS if flat.collective not in ("gather", "scatter")),
)
