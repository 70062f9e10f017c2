"""A program for other ranks than those that it was written for."""

from __future__ import annotations

from collections.abc import Sequence

from plait.schedule.steps import Buffer, Chunk, Chunks, Peer, Program, Run, Step, UnrolledStep


def relabelled(program: Program, order: Sequence[int]) -> Program:
    """The program of place `program.rank` in `order`, for the rank that has that place."""

    def peer(place: Peer) -> Peer:
        return Peer(order[place.rank], place.channel)

    def run(chunk: Chunk) -> Run:
        block, part = divmod(chunk.number, program.chunks)
        per_rank = program.lengths[chunk.buffer] > program.chunks and chunk.buffer != Buffer.SCRATCH
        return Run(chunk.buffer, order[block] * program.chunks + part if per_rank else chunk.number)

    def runs(chunks: Sequence[Chunk]) -> Chunks:
        return tuple(map(run, chunks))

    def step(old: UnrolledStep) -> Step:
        sources = tuple(peer(s) if isinstance(s, Peer) else runs(s) for s in old.sources)
        return Step(sources, runs(old.into), tuple(map(peer, old.to)), runs(old.like), old.after)

    phases = tuple(
        tuple(tuple(map(step, program.unroll(lane))) for lane in phase) for phase in program.phases
    )
    return program._replace(rank=order[program.rank], phases=phases)
