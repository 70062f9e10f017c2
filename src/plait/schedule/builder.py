"""Writes one rank's program, a step at a time. This interface is provisional."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator

from plait.errors import ScheduleError, UsageError
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.spans import Index, Span
from plait.schedule.steps import Action, Buffer, Chunks, Peer, Position, Program, Repeat, Run, Step

Rank = int | Index | Peer
"""The other end of a message. A number is taken modulo the group's size, on channel 0."""
Ranks = Rank | Iterable[Rank]


class Builder:
    """The ``p`` that an algorithm is given: its rank, its buffers and the steps it can take.

    A buffer has a block for each rank in the output of allgather and gather, the input of
    reduce_scatter and scatter, and both of alltoall. In place, the other buffer is the rank's own
    block of that one; alltoall is never in place. In an uneven call, a chunk fits only one of a
    block with the same count. `like` may name a buffer that only the root holds.
    """

    def __init__(
        self,
        collective: str | Collective,
        rank: int,
        size: int,
        root: int = 0,
        hosts: tuple[int, ...] = (),
    ) -> None:
        self._collective = collective_named(collective)
        self._collective.check_group(size, root)
        if not 0 <= rank < size:
            raise UsageError(f"{collective}: rank {rank} is not one of the ranks 0 to {size - 1}")
        self.rank = rank
        self.size = size
        self.root = root if self._collective.rooted else 0
        self.hosts = hosts
        """Each rank's host, for the built-ins that are written for one placement."""
        self._chunks = 1
        self._chunks_are_named = False
        self._scratch = 0
        self._scratch_in_phase = 0
        self._phases: list[list[list[Step | Repeat]]] = [[[]]]
        self._lane = 0
        self._repeated: list[Step] | None = None
        self._after: tuple[Position, ...] = ()

    def cut(self, chunks: int) -> None:
        """Cut every block into ``chunks`` chunks instead of one."""
        if self._chunks_are_named:
            raise ScheduleError("cut() must come before any use of input or output")
        if chunks < 1:
            raise ScheduleError(f"a block has at least one chunk, not {chunks}")
        self._chunks = operator.index(chunks)

    @property
    def input(self) -> Span:
        return self._whole(Buffer.INPUT)

    @property
    def output(self) -> Span:
        return self._whole(Buffer.OUTPUT)

    def scratch(self, like: Span) -> Span:
        """New chunks with the lengths of ``like``, which last until the end of the phase."""
        count = len(like)
        runs = (Run(Buffer.SCRATCH, self._scratch_in_phase, count),) if count else ()
        self._scratch_in_phase += count
        self._scratch = max(self._scratch, self._scratch_in_phase)
        return Span(runs, like.like, self._chunks)

    @staticmethod
    def join(spans: Iterable[Span]) -> Span:
        """Many spans as one, so that they travel in one message."""
        return Span.join(spans)

    def peer(self, rank: int | Index, channel: int = 0) -> Peer:
        """A rank, modulo the group's size, on a channel from 0 to 254."""
        if isinstance(rank, Index):
            return Peer(rank.start % self.size, channel, rank.move % self.size)
        return Peer(operator.index(rank) % self.size, channel)

    def others(self, channel: int = 0) -> list[Peer]:
        """Every other rank, starting from the next so that no rank is everyone's first."""
        return [self.peer(self.rank + offset, channel) for offset in range(1, self.size)]

    def copy(self, data: Span, into: Span, *, to: Ranks = ()) -> None:
        """Copy chunks, and send them in the same step."""
        self.reduce(data, into=into, to=to)

    def send(self, data: Span, to: Ranks) -> None:
        """Send chunks to one rank or to a set, which may be empty."""
        if peers := self._peers(to):
            self.reduce(data, to=peers)

    def recv(
        self, source: Rank, into: Span | None = None, *, to: Ranks = (), like: Span | None = None
    ) -> None:
        """Receive a message, then store it, forward it, or both."""
        self.reduce(source, into=into, to=to, like=like)

    def reduce(
        self,
        *operands: Span | Rank,
        into: Span | None = None,
        to: Ranks = (),
        like: Span | None = None,
        action: Action = Action.REDUCE,
    ) -> None:
        """Reduce chunks and ranks' messages left to right; store the result, send it, or both.

        ``like`` gives the data's lengths, and is needed only where a step names no chunks.
        """
        spans = [span for span in (like, *operands, into) if isinstance(span, Span)]
        if not spans:
            raise ScheduleError("a step that names no chunks needs like= to give their lengths")
        counts = sorted({len(span) for span in spans})
        if len(counts) > 1 or counts == [0]:
            raise ScheduleError(
                f"a step's operands need the same number of chunks, one or more, not {counts}"
            )
        sources = tuple(o.runs if isinstance(o, Span) else self._peer(o) for o in operands)
        stored = () if into is None else into.runs
        self._add(Step(sources, stored, self._peers(to), spans[0].like, action=action))

    def signal(self, to: Ranks, action: Action = Action.REDUCE) -> None:
        """Send a message without data."""
        if peers := self._peers(to):
            self._add(Step(to=peers, action=action))

    def wait(self, sources: Ranks, action: Action = Action.REDUCE) -> None:
        """Receive a signal from each of ``sources``."""
        if peers := self._peers(sources):
            self._add(Step(sources=peers, action=action))

    def settle(self, source: Ranks = ()) -> None:
        """Turn Adasum's dot products, or those that `source` shares, into weights."""
        self._add(Step(sources=self._peers(source), action=Action.SETTLE))

    def repeat(self, times: int) -> Iterator[Index]:
        """Loop like ``range(times)``, but run the body once, with an index for all turns."""
        self._require_no_repeat("another repeat")
        if times <= 0:
            return
        body = self._repeated = []
        yield Index(0, 1, times)
        self._repeated = None
        if body:
            self._phases[-1][self._lane].append(Repeat(operator.index(times), tuple(body)))

    def lane(self, number: int) -> None:
        """Add the following steps to this lane. A phase starts in lane 0."""
        self._require_no_repeat("a change of lane")
        if number < 0:
            raise ScheduleError(f"lanes count from 0, so there is no lane {number}")
        lanes = self._phases[-1]
        lanes += ([] for _ in range(len(lanes), number + 1))
        self._lane = number

    def mark(self) -> Position:
        """The latest step of the current lane, for `after`."""
        self._require_no_repeat("a mark")
        count = sum(
            item.times * len(item.steps) if isinstance(item, Repeat) else 1
            for item in self._phases[-1][self._lane]
        )
        if count == 0:
            raise ScheduleError(f"lane {self._lane} has no step to mark")
        return Position(self._lane, count - 1)

    def after(self, *marks: Position) -> None:
        """Make the next step wait for marked steps of this phase."""
        self._after += marks

    def phase(self) -> None:
        """Start a phase, which runs once this rank has done every slice of the last."""
        self._require_no_repeat("a new phase")
        self._require_no_after()
        self._phases.append([[]])
        self._lane = self._scratch_in_phase = 0

    def program(self) -> Program:
        """What has been written."""
        self._require_no_repeat("a break or a return")
        self._require_no_after()
        phases = tuple(tuple(map(tuple, lanes)) for lanes in self._phases)
        return Program(self.rank, self.size, self._chunks, self._lengths(), phases)

    def _lengths(self) -> tuple[int, int, int]:
        return (
            self._collective.blocks(Buffer.INPUT, self.size) * self._chunks,
            self._collective.blocks(Buffer.OUTPUT, self.size) * self._chunks,
            self._scratch,
        )

    def _whole(self, buffer: Buffer) -> Span:
        self._chunks_are_named = True
        runs = (Run(buffer, 0, self._lengths()[buffer]),)
        return Span(runs, runs, self._chunks, whole=True)

    def _peer(self, rank: Rank) -> Peer:
        return rank if isinstance(rank, Peer) else self.peer(rank)

    def _peers(self, ranks: Ranks) -> tuple[Peer, ...]:
        if isinstance(ranks, Peer) or not isinstance(ranks, Iterable):
            return (self._peer(ranks),)
        return tuple(map(self._peer, ranks))

    def _add(self, step: Step) -> None:
        step = Step(
            tuple(s if isinstance(s, Peer) else self._wrapped(s) for s in step.sources),
            self._wrapped(step.into),
            step.to,
            self._wrapped(step.like),
            self._after,
            step.action,
        )
        self._after = ()
        if self._repeated is not None:
            self._repeated.append(step)
        elif _moves(step):
            raise ScheduleError("a repeat's index was used outside its loop")
        else:
            self._phases[-1][self._lane].append(step)

    def _wrapped(self, runs: Chunks) -> Chunks:
        """The runs with each start inside its buffer: part of a wrapping run may lie beyond."""
        lengths = self._lengths()
        return tuple(
            run
            if run.first < lengths[run.buffer]
            else run._replace(first=run.first % lengths[run.buffer])
            for run in runs
        )

    def _require_no_repeat(self, what: str) -> None:
        if self._repeated is not None:
            raise ScheduleError(f"a repeat cannot hold {what}")

    def _require_no_after(self) -> None:
        if self._after:
            raise ScheduleError("after() must be followed by a step in the same phase")


def _moves(step: Step) -> bool:
    return any(
        operand.move if isinstance(operand, Peer) else any(run.move for run in operand)
        for operand in (*step.sources, step.into, *step.to, step.like)
    )
