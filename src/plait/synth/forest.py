"""A tree for every chunk, and the programs that pipeline the chunks down them.

A rank has one step for each tree that it is on, which receives, reduces, stores and forwards. The
step's lane is its level in the tree, so a lane waits only for the level before it, and all levels
work on different slices at once. Every lane takes the trees in one order, which rules out deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from plait.schedule.agreement import AGREEMENT_CHANNEL
from plait.schedule.collectives import Collective
from plait.schedule.steps import CALLERS_BUFFERS, Buffer, Chunks, Peer, Program, Run, Step
from plait.synth.trees import Parents

_LANES = AGREEMENT_CHANNEL  # a lane sends on the channel of its number; deeper levels wrap round


class Route(NamedTuple):
    """A chunk is reduced up one tree, if the collective reduces, and then copied down another."""

    piece: int
    roots: frozenset[int]
    inward: Parents
    outward: Parents

    def moved(self, piece: int, places: list[int]) -> Route:
        inward, outward = ({places[a]: places[b] for a, b in t.items()} for t in self[2:])
        return Route(piece, frozenset(places[root] for root in self.roots), inward, outward)


def programs_of(
    collective: Collective, size: int, root: int, chunks: int, routes: Iterator[Route]
) -> list[Program]:
    """`routes` has `chunks` for each of the collective's pieces."""
    blocks = [
        [{piece: block for block, piece in enumerate(own)} for own in layout]
        for layout in (collective.layout(buffer, size, root) for buffer in CALLERS_BUFFERS)
    ]
    inputs, outputs = (collective.blocks(buffer, size) * chunks for buffer in CALLERS_BUFFERS)
    runs = [
        [(Run(buffer, number),) for number in range(length)]
        for buffer, length in zip(CALLERS_BUFFERS, (inputs, outputs), strict=True)
    ]
    measure = runs[collective.per_rank[0] if collective.per_rank else Buffer.INPUT]
    is_personal = len(collective.per_rank) == 2  # each pair of ranks may have its own count
    lanes: list[dict[int, list[Step]]] = [defaultdict(list) for _ in range(size)]
    peers: dict[int, list[Peer]] = {}
    parts: dict[int, int] = defaultdict(int)

    def peer(rank: int, level: int) -> Peer:
        if (channel := level % _LANES) not in peers:
            peers[channel] = [Peer(each, channel) for each in range(size)]
        return peers[channel][rank]

    def own(buffer: Buffer, rank: int) -> Chunks:
        block = blocks[buffer][rank].get(piece)
        return () if block is None else runs[buffer][block * chunks + part]

    def add(
        rank: int, level: int, sources: list[Chunks | Peer], into: Chunks, to: list[int]
    ) -> None:
        if into or to:
            to.sort(key=lambda target: (target - rank) % size)
            readers = tuple([peer(target, level) for target in to])
            lengths = (into or own(Buffer.INPUT, rank) or like) if is_personal else like
            lanes[rank][level % _LANES].append(Step(tuple(sources), into, readers, lengths))

    for piece, roots, inward, outward in routes:
        part, parts[piece] = parts[piece], parts[piece] + 1
        like = measure[(piece * chunks + part) % len(measure)]
        givers, depths = _family(inward, roots)
        takers, levels = _family(outward, roots)
        height = max(depths.values())
        for rank, depth in reversed(depths.items()):
            level = height - depth
            sources: list[Chunks | Peer] = [mine] if (mine := own(Buffer.INPUT, rank)) else []
            sources += (peer(giver, level - 1) for giver in givers[rank])
            if depth:
                add(rank, level, sources, (), [inward[rank]])
            else:
                add(rank, level, sources, own(Buffer.OUTPUT, rank), takers[rank])
        for rank, parent in outward.items():
            level = height + levels[rank]
            add(rank, level, [peer(parent, level - 1)], own(Buffer.OUTPUT, rank), takers[rank])
    phases = (tuple(tuple(each[level]) for level in sorted(each)) or ((),) for each in lanes)
    return [
        Program(rank, size, chunks, (inputs, outputs, 0), (phase,))
        for rank, phase in enumerate(phases)
    ]


def _family(parents: Parents, roots: frozenset[int]) -> tuple[dict[int, list[int]], dict[int, int]]:
    """Each rank's children, and its depth."""
    children, depths = defaultdict(list), dict.fromkeys(roots, 0)
    for rank, parent in parents.items():
        children[parent].append(rank)
        depths[rank] = depths[parent] + 1
    return children, depths
