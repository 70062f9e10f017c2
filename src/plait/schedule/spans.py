"""How an algorithm names chunks: spans of buffers, and the index that moves them in a repeat."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NoReturn

from plait.errors import ScheduleError
from plait.schedule.steps import Chunk, Chunks, Run


class Index:
    """A number that is ``start + move * turn`` on each of a repeat's ``times`` turns."""

    __slots__ = ("move", "start", "times")

    def __init__(self, start: int, move: int = 0, times: int = 1) -> None:
        self.start = start
        self.move = move
        self.times = times

    @staticmethod
    def of(number: int | Index) -> Index:
        return number if isinstance(number, Index) else Index(operator.index(number))

    def __add__(self, other: int | Index) -> Index:
        other = Index.of(other)
        return Index(self.start + other.start, self.move + other.move, max(self.times, other.times))

    def __mul__(self, factor: int) -> Index:
        factor = operator.index(factor)
        return Index(self.start * factor, self.move * factor, self.times)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: int | Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def _refuse(self, *_: object) -> NoReturn:
        raise ScheduleError(
            "a repeat's index stands for all turns at once, so it can only be added to and "
            "multiplied; loop over range() to treat turns differently"
        )

    # The defaults for the first two would silently take one branch on every turn.
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __index__ = _refuse


class Span:
    """A sequence of chunks. Indices and slices wrap round its end, and ``+`` joins two."""

    __slots__ = ("_block", "_whole", "like", "runs")

    def __init__(self, runs: Chunks, like: Chunks, block: int = 1, *, whole: bool = False) -> None:
        self.runs = runs
        self.like = like
        """The input or output chunks whose lengths these have."""
        self._block = block
        self._whole = whole

    @staticmethod
    def join(spans: Iterable[Span]) -> Span:
        parts = list(spans)
        return Span(
            _merged(run for part in parts for run in part.runs),
            _merged(run for part in parts for run in part.like),
            parts[0]._block if parts else 1,
        )

    def __len__(self) -> int:
        return count_chunks(self.runs)

    def __add__(self, other: Span) -> Span:
        return Span.join((self, other))

    # Indices wrap, so the default iteration by index would never end.
    __iter__ = None

    def __getitem__(self, key: int | Index | slice) -> Span:
        if self._whole and type(key) is int and (whole := self.runs[0]).length:
            runs = (Run(whole.buffer, key % whole.length),)
            return Span(runs, runs, self._block)
        if not isinstance(key, slice):
            return self._take(Index.of(key), 1)
        start = Index.of(0 if key.start is None else key.start)
        length = Index.of(len(self) if key.stop is None else key.stop) - start
        if key.step is not None or length.move:
            raise ScheduleError("a slice of chunks has no stride, and one length on every turn")
        return self._take(start, length.start)

    def block(self, number: int | Index) -> Span:
        """All chunks of one block."""
        return self._take(Index.of(number) * self._block, self._block)

    def holding(self, like: Span) -> Span:
        """The same scratch, reused for data with the lengths of ``like``."""
        if len(like) != len(self):
            raise ScheduleError(f"{len(self)} chunks cannot hold data of {len(like)}")
        return Span(self.runs, like.like, self._block)

    def _take(self, start: Index, length: int) -> Span:
        total = len(self)
        if not 0 <= length <= total:
            raise ScheduleError(f"cannot take {length} chunks from a span of {total}")
        if length == 0:
            return Span((), (), self._block)
        if self._whole:
            runs = (Run(self.runs[0].buffer, start.start % total, length, start.move % total),)
            return Span(runs, runs, self._block)
        return Span(_part(self.runs, start, length), _part(self.like, start, length), self._block)


def count_chunks(runs: Chunks) -> int:
    return runs[0].length if len(runs) == 1 else sum([run.length for run in runs])


def runs_of(chunks: Iterable[Chunk]) -> Chunks:
    return _merged(Run(*chunk) for chunk in chunks)


def _part(runs: Chunks, start: Index, length: int) -> Chunks:
    total = count_chunks(runs)
    skip = start.start % total
    if start.move:
        # A moving run wraps round its whole buffer, which is not where a part of it ends.
        last = skip + start.move * (start.times - 1)
        if len(runs) > 1 or min(skip, last) < 0 or max(skip, last) + length > total:
            raise ScheduleError(
                "a repeat's index can wrap round all of input or output, "
                "but must stay within consecutive chunks of any other span"
            )
    taken = []
    for run in runs + runs:
        count = min(run.length - skip, length)
        if count > 0:
            taken.append(Run(run.buffer, run.first + skip, count, run.move + start.move))
            length -= count
        skip = max(skip - run.length, 0)
    return tuple(taken)


def _merged(runs: Iterable[Run]) -> Chunks:
    merged: list[Run] = []
    end = None
    for run in runs:
        buffer, first, length, move = run
        if first == end and (last := merged[-1]).buffer == buffer and last.move == move:
            merged[-1] = Run(buffer, last.first, last.length + length, move)
        else:
            merged.append(run)
        end = first + length
    return tuple(merged)
