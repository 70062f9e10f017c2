"""What a program is made of.

There is one kind of step. It combines its sources in their stated order, then stores the result,
sends it, or both. A copy, a send, a receive and a fused receive-reduce-forward are all that step.

A buffer is one block, or one block a rank, and each block is cut into ``Program.chunks`` chunks.
The engine runs a phase once for each slice of the chunks. A lane finishes one slice before it
begins the next, but may run ahead of the other lanes: see `plait.schedule.pipeline`.
"""

import enum
from typing import NamedTuple


class Buffer(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


CALLERS_BUFFERS = Buffer.INPUT, Buffer.OUTPUT


class Action(enum.IntEnum):
    """What a step does with its operands. All but the first are for Adasum.

    A rank has three dot products and two weights for each tensor, which outlast slices and phases.
    """

    REDUCE = 0
    AVERAGE = 1
    MEASURE = 2
    """Add two operands' dot products to the rank's, and store the one that is a message."""
    BLEND = 3
    """Add two operands, each times its weight."""
    SHARE = 4
    """Send the dot products, or add a peer's. This and the next run in the first slice only."""
    SETTLE = 5
    """Turn the dot products, or those of a peer, into weights, and clear them."""


class Run(NamedTuple):
    """Consecutive chunks, wrapping round the end of their buffer."""

    buffer: Buffer
    first: int
    length: int = 1
    move: int = 0
    """Added to ``first`` on each turn of a `Repeat`."""


class Peer(NamedTuple):
    """The other end of a message. Messages match in order per sender, receiver and channel."""

    rank: int
    channel: int = 0
    move: int = 0
    """Added to ``rank``, modulo the group's size, on each turn of a `Repeat`."""


class Position(NamedTuple):
    """A step of the same phase and rank; ``step`` counts with repeats unrolled."""

    lane: int
    step: int


Chunks = tuple[Run, ...]


class Step(NamedTuple):
    sources: tuple[Chunks | Peer, ...] = ()
    into: Chunks = ()
    to: tuple[Peer, ...] = ()
    like: Chunks = ()
    """The input or output chunks whose lengths the step's data has. Empty for a signal."""
    after: tuple[Position, ...] = ()
    action: Action = Action.REDUCE


class Repeat(NamedTuple):
    times: int
    steps: tuple[Step, ...]


Lane = tuple[Step | Repeat, ...]
Phase = tuple[Lane, ...]


class Chunk(NamedTuple):
    buffer: Buffer
    number: int


class UnrolledStep(NamedTuple):
    """A step with every chunk and peer spelt out."""

    sources: tuple[tuple[Chunk, ...] | Peer, ...]
    into: tuple[Chunk, ...]
    to: tuple[Peer, ...]
    like: tuple[Chunk, ...]
    after: tuple[Position, ...]
    action: Action = Action.REDUCE

    def zero_copy_chunks(self) -> tuple[Chunk, ...]:
        """The chunks of the caller's that hold its whole message, for receivers to read there."""
        only = self.sources[0] if len(self.sources) == 1 else None
        home = self.into if only is None or isinstance(only, Peer) else only
        is_callers = all(chunk.buffer != Buffer.SCRATCH for chunk in home)
        return tuple(home) if self.to and is_callers else ()


class Program(NamedTuple):
    """One rank's share of a schedule.

    Scratch holds a slice, and nothing from one phase to the next, unless the collective keeps it.
    """

    rank: int
    size: int
    chunks: int
    """Chunks in a block."""
    lengths: tuple[int, int, int]
    """Chunks in each `Buffer`."""
    phases: tuple[Phase, ...]

    def unroll(self, lane: Lane) -> list[UnrolledStep]:
        steps: list[UnrolledStep] = []
        for item in lane:
            times, body = item if isinstance(item, Repeat) else (1, (item,))
            steps += (self._on_turn(step, turn) for turn in range(times) for step in body)
        return steps

    def _on_turn(self, step: Step, turn: int) -> UnrolledStep:
        def peer(start: Peer) -> Peer:
            return Peer((start.rank + turn * start.move) % self.size, start.channel)

        def chunks(runs: Chunks) -> tuple[Chunk, ...]:
            return tuple(
                Chunk(run.buffer, (run.first + turn * run.move + i) % self.lengths[run.buffer])
                for run in runs
                for i in range(run.length)
            )

        sources = tuple(peer(s) if isinstance(s, Peer) else chunks(s) for s in step.sources)
        to = tuple(map(peer, step.to))
        into, like = chunks(step.into), chunks(step.like)
        return UnrolledStep(sources, into, to, like, step.after, step.action)
