"""Follows one chunk of a rank's input through a schedule, into every sum that it is part of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.graph import Graph
from plait.schedule.steps import Buffer, Chunk, Chunks, Peer, Program


class Origin(NamedTuple):
    rank: int
    chunk: int


class Hop(NamedTuple):
    """A message that carries the chunk."""

    phase: int
    round: int
    source: int
    target: int
    is_reduced: bool
    """Whether its target combines it with other data."""


def origin_of(schedule: Schedule, text: str | None) -> Origin:
    """From `RANK` or `RANK:CHUNK`. What is left out is chosen so that the chunk has to travel."""
    size, collective, root = schedule.size, schedule.definition, schedule.root
    words = text.split(":") if text is not None else []
    if len(words) > 2 or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise UsageError(f"expected a chunk as RANK or RANK:NUMBER, not {text!r}")
    rank = (root + size // 2) % size if collective.root_only == Buffer.OUTPUT else root
    if (rank := int(words[0]) if words else rank) >= size:
        raise UsageError(f"the chunk's rank must be below {size}, not {rank}")
    per_block = schedule.programs[rank].chunks
    held = collective.held(Buffer.INPUT, rank, size, root) * per_block
    chunk = per_block - 1 if collective.reduces else 0  # its first is often reduced at home
    if Buffer.INPUT in collective.per_rank:
        chunk = (rank + size // 2) % size * per_block
    if (chunk := int(words[1]) if words[1:] else chunk) >= held and words:
        raise UsageError(f"the input of rank {rank} has {held} chunks, and so no chunk {chunk}")
    return Origin(rank, chunk)


def hops_of(schedule: Schedule, origin: Origin) -> Iterator[Hop]:
    programs = [schedule.runnable(rank) for rank in range(schedule.size)]
    holding: dict[int, set[Chunk]] = defaultdict(set)
    holding[origin.rank].add(Chunk(Buffer.INPUT, origin.chunk))
    for phase in range(len(programs[0].phases)):
        graph = Graph(programs, phase)
        ranks, turns, rounds = graph.rank.tolist(), graph.turn.tolist(), graph.round.tolist()
        senders: dict[int, list[int]] = defaultdict(list)
        ends = graph.messages.receiver.tolist(), graph.messages.sender.tolist()
        for receiver, sender in zip(*ends, strict=True):
            senders[receiver].append(sender)
        results: dict[int, set[int]] = {}  # the places of the chunk in a step's data
        for number in graph.order.tolist():
            step, rank, turn = graph.steps[number], ranks[number], turns[number]
            program, held, places = programs[rank], holding[rank], set[int]()
            for sender in senders.get(number, ()):
                if sender in results:
                    places |= results[sender]
                    yield Hop(phase, rounds[sender], ranks[sender], rank, len(step.sources) > 1)
            if held:
                for runs in (each for each in step.sources if not isinstance(each, Peer)):
                    places.update(at for at, _ in _found(program, runs, turn, held))
                held -= {chunk for _, chunk in _found(program, step.into, turn, held)}
            if places:
                results[number] = places
                if step.into:
                    held.update(_at(program, step.into, turn, place) for place in places)


def _found(program: Program, runs: Chunks, turn: int, held: set[Chunk]) -> list[tuple[int, Chunk]]:
    """Those of `held` that are in the runs, with their places there."""
    found, before = [], 0
    for buffer, first, length, move in runs:
        for chunk in held:
            if chunk.buffer == buffer:
                place = (chunk.number - first - turn * move) % program.lengths[buffer]
                if place < length:
                    found.append((before + place, chunk))
        before += length
    return found


def _at(program: Program, runs: Chunks, turn: int, place: int) -> Chunk:
    for run in runs:
        if place < run.length:
            break
        place -= run.length
    return Chunk(run.buffer, (run.first + turn * run.move + place) % program.lengths[run.buffer])
