"""Turns threadblocks into lanes, step for step, so that a fault's lane and step are the file's.

A file may write its input, and may use the output as scratch. A program may do neither, so such
writes go to scratch. A file is first verified with its input copied to where it will be written,
which keeps any race that it has. Then the copy is dropped, and first reads go to the input itself.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from plait.errors import ScheduleError, UsageError
from plait.formats import limits
from plait.formats.msccl.threadblocks import KINDS, Document, Operation, Threadblock
from plait.schedule import Schedule, effort
from plait.schedule.collectives import collective_named
from plait.schedule.ordering import Event, order_phase
from plait.schedule.spans import runs_of
from plait.schedule.steps import (
    CALLERS_BUFFERS,
    Buffer,
    Chunk,
    Chunks,
    Peer,
    Position,
    Program,
    Run,
    Step,
)

_DEFAULT_MOST_BYTES = 1 << 27
_PASSES = 5  # a file is translated, and verified, several times


class _Held(NamedTuple):
    home: Chunk
    like: Chunk
    ranks: int
    """A bit for each rank that contributes."""


def schedule_of(document: Document, name: str) -> Schedule:
    """Verified in each placement that the file claims."""
    definition, size = collective_named(document.collective), len(document.gpus)
    if definition.per_rank and document.length % size:
        raise ScheduleError(f"{size} ranks cannot share nchunksperloop={document.length} equally")
    if document.in_place and not definition.has_in_place_form:
        raise UsageError(f"{definition.name} has no in-place form")
    operations = [each for gpu in document.gpus for each in _operations(gpu.threadblocks)]
    handled = 2 * (size * document.length + sum(each.length for each in operations))
    limits.check_chunks(handled + sum(sum(gpu.lengths) for gpu in document.gpus))
    effort.spend(_PASSES * (handled + len(operations)))
    events = order_phase([_skeleton(document, rank) for rank in range(size)], 0)
    placements = [True] * document.in_place + [False] * document.out_of_place
    root = _Translation(document, events, placements[0], None, copies=False).root()
    for in_place in placements:
        _ = _Translation(document, events, in_place, root, copies=True).schedule(name).proof
    schedule = _Translation(document, events, placements[-1], root, copies=False).schedule(name)
    schedule.byte_range = document.least_bytes, document.most_bytes or _DEFAULT_MOST_BYTES
    traffic: Counter[tuple[int, int]] = Counter()
    for event in events:
        for peer in event.step.to:
            traffic[event.rank, peer.rank] += len(event.step.like)
    schedule.wiring = dict(traffic)
    return schedule


def _operations(blocks: list[Threadblock]) -> list[Operation]:
    return [operation for block in blocks for operation in block.operations]


def _skeleton(document: Document, rank: int) -> Program:
    """The messages and waits alone, which give an order in which the steps can run."""

    def lane(block: Threadblock) -> Iterator[Step]:
        # A connection holds two messages and a channel one, so two channels take turns.
        sources, targets = (
            itertools.cycle([Peer(peer, 2 * block.channel), Peer(peer, 2 * block.channel + 1)])
            for peer in (block.receive, block.send)
        )
        for operation in block.operations:
            kind = KINDS[operation.kind]
            yield Step(
                (next(sources),) if kind.receives else (),
                to=(next(targets),) if kind.sends else (),
                like=(Run(Buffer.INPUT, 0, operation.length),),
                after=(operation.after,) if operation.after else (),
            )

    lanes = tuple(tuple(lane(block)) for block in document.gpus[rank].threadblocks)
    return Program(rank, len(document.gpus), 1, (document.length, 0, 0), (lanes,))


class _Translation:
    """Without a root, every rank is taken for one, to see where the data comes from or goes."""

    def __init__(
        self,
        document: Document,
        events: list[Event],
        in_place: bool,
        root: int | None,
        *,
        copies: bool,
    ) -> None:
        self._document, self._in_place, self._root = document, in_place, root
        self._definition = definition = collective_named(document.collective)
        self._size = size = len(document.gpus)
        self._chunks = document.length // (size if definition.per_rank else 1)
        self._lengths = [definition.blocks(b, size) * self._chunks for b in CALLERS_BUFFERS]
        self._shadows: list[dict[Chunk, Chunk]] = [{} for _ in range(size)]
        self._memory = [self._inputs(rank) for rank in range(size)]
        self._first_copies = [self._copy_in(rank) if copies else () for rank in range(size)]
        self._contributors = 0
        self._results: dict[Event, list[_Held]] = {}
        self._steps = {(e.rank, e.lane, e.number): self._step(e) for e in events}

    def root(self) -> int:
        if self._definition.root_only == Buffer.INPUT:
            return max(self._contributors.bit_length() - 1, 0)

        def gathered(rank: int) -> int:
            outputs = (self._memory[rank].get(self._location(rank, c)) for c in self._outputs(rank))
            return sum(held.ranks.bit_count() for held in outputs if held)

        return max(range(self._size), key=gathered) if self._definition.rooted else 0

    def schedule(self, name: str) -> Schedule:
        programs = map(self._program, range(self._size))
        return Schedule(name, self._definition, programs, self._root or 0)

    def _program(self, rank: int) -> Program:
        gpu, first = self._document.gpus[rank], self._first_copies[rank]
        lanes = [
            [self._steps[rank, lane, number] for number in range(len(block.operations))]
            for lane, block in enumerate(gpu.threadblocks)
        ]
        for lane in filter(None, lanes if first else ()):
            lane[0] = lane[0]._replace(after=(*lane[0].after, Position(len(lanes), 0)))
        # In place, what the file never writes is already where it belongs.
        outputs = (
            (self._memory[rank].get(self._location(rank, c)), c) for c in self._outputs(rank)
        )
        last = _copy(
            [(held, c) for held, c in outputs if held and held.home.buffer == Buffer.INPUT]
        )
        lengths = *self._lengths, gpu.lengths[Buffer.SCRATCH] + len(self._shadows[rank])
        phase = (*map(tuple, lanes), *filter(None, [first, last]))
        return Program(
            rank, self._size, self._chunks, (lengths[0], lengths[1], lengths[2]), (phase,)
        )

    def _held(self, buffer: Buffer, rank: int) -> int:
        root = rank if self._root is None else self._root
        return self._definition.held(buffer, rank, self._size, root) * self._chunks

    def _outputs(self, rank: int) -> list[Chunk]:
        return [Chunk(Buffer.OUTPUT, n) for n in range(self._held(Buffer.OUTPUT, rank))]

    def _inputs(self, rank: int) -> dict[Chunk, _Held]:
        gathers = self._definition.per_rank == (Buffer.OUTPUT,)
        inputs = (Chunk(Buffer.INPUT, n) for n in range(self._held(Buffer.INPUT, rank)))
        return {
            self._location(rank, chunk): _Held(
                chunk,
                Chunk(Buffer.OUTPUT, rank * self._chunks + chunk.number) if gathers else chunk,
                1 << rank,
            )
            for chunk in inputs
        }

    def _copy_in(self, rank: int) -> tuple[Step, ...]:
        memory = self._memory[rank]
        moves = [(held, self._home(rank, place, held.like)) for place, held in memory.items()]
        for place, (held, home) in zip(list(memory), moves, strict=True):
            memory[place] = held._replace(home=home)
        return _copy(moves)

    def _location(self, rank: int, chunk: Chunk) -> Chunk:
        """One name for what input and output share in place: the output's."""
        if not self._in_place or chunk.buffer != Buffer.INPUT:
            return chunk
        per_rank = self._definition.per_rank
        own = rank * self._chunks
        if per_rank == (Buffer.INPUT,):
            is_own = own <= chunk.number < own + self._chunks
            return Chunk(Buffer.OUTPUT, chunk.number - own) if is_own else chunk
        return Chunk(Buffer.OUTPUT, chunk.number + own * bool(per_rank))

    def _home(self, rank: int, location: Chunk, like: Chunk) -> Chunk:
        """Where a value goes that the file puts at `location`."""
        is_output = location.buffer == Buffer.OUTPUT and self._held(Buffer.OUTPUT, rank) > 0
        fits = (location.number - like.number) % self._chunks == 0
        if location.buffer == Buffer.SCRATCH or (is_output and fits):
            return location
        shadows, first = self._shadows[rank], self._document.gpus[rank].lengths[Buffer.SCRATCH]
        return shadows.setdefault(location, Chunk(Buffer.SCRATCH, first + len(shadows)))

    def _locations(self, event: Event, start: Chunk) -> list[Chunk]:
        lengths = *self._lengths, self._document.gpus[event.rank].lengths[Buffer.SCRATCH]
        end = start.number + len(event.step.like)
        if end > lengths[start.buffer]:
            name = start.buffer.name.lower()
            raise event.fault(f"uses {name} chunk {end - 1}, but there are {lengths[start.buffer]}")
        return [
            self._location(event.rank, start._replace(number=n)) for n in range(start.number, end)
        ]

    def _read(self, event: Event, start: Chunk) -> list[_Held]:
        values = []
        for location in self._locations(event, start):
            if (held := self._memory[event.rank].get(location)) is None:
                name = f"{location.buffer.name.lower()} chunk {location.number}"
                raise event.fault(f"reads {name} before it is written")
            self._contributors |= held.ranks
            values.append(held)
        return values

    def _step(self, event: Event) -> Step:
        operation = (
            self._document.gpus[event.rank].threadblocks[event.lane].operations[event.number]
        )
        kind, step = KINDS[operation.kind], event.step
        is_idle = operation.kind == "cpy" and (
            self._locations(event, operation.source) == self._locations(event, operation.target)
        )
        if is_idle or not step.like:
            return Step(after=step.after)
        starts = [operation.target] * kind.accumulates + [operation.source] * kind.reads
        own = [self._read(event, start) for start in starts]
        operands = [self._results[sender] for sender in event.senders.values()] + own
        values = self._results[event] = [
            column[0]._replace(ranks=column[0].ranks | column[-1].ranks)
            for column in zip(*operands, strict=True)
        ]
        into = []
        targets = self._locations(event, operation.target) if kind.stores else []
        for location, value in zip(targets, values, strict=False):
            into.append(self._home(event.rank, location, value.like))
            self._memory[event.rank][location] = value._replace(home=into[-1])
        sources: list[Chunks | Peer] = [*event.senders]
        sources += (runs_of(held.home for held in each) for each in own)
        like = runs_of(value.like for value in values)
        return Step(tuple(sources), runs_of(into), step.to, like, step.after)


def _copy(moves: list[tuple[_Held, Chunk]]) -> tuple[Step, ...]:
    if not moves:
        return ()
    source, like = runs_of(h.home for h, _ in moves), runs_of(h.like for h, _ in moves)
    return (Step((source,), runs_of(target for _, target in moves), like=like),)
