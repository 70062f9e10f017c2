"""Time one library's collectives from inside a rank.

A sample is a batch of calls, each on its own freshly written buffer, so that no library profits
from data left in a peer's cache. Writing and checking happen outside the clock.
"""

from __future__ import annotations

import itertools
import time

import numpy as np

from plait.bench.libraries import Call, Library
from plait.bench.plan import COLLECTIVES, Plan, Row
from plait.bench.values import Values
from plait.errors import UsageError

_BATCH_BYTES, _MAX_BATCH = 256 << 10, 32
_MIN_SAMPLES, _MAX_SAMPLES = 5, 1000
_SECONDS_A_ROW = 0.05


def measure(library: Library, plan: Plan) -> list[Row]:
    """Return the same rows on every rank."""
    values = Values(plan.element, plan.operator, library.rank, library.size)
    return [
        _Case(library, plan, values, op, count).measure()
        for op in plan.ops
        for count in plan.counts(op, library.size)
    ]


def _then(first: Call, second: Call) -> Call:
    return lambda: (first(), second())


class _Case:
    def __init__(self, library: Library, plan: Plan, values: Values, op: str, count: int) -> None:
        self._library, self._plan, self._values = library, plan, values
        self._op, self._count, self._bytes = op, count, count * plan.element.itemsize
        collective, part = COLLECTIVES[op], count // library.size
        taken = part if collective.takes_part else count
        given = {"in place": 0, "part": part, "whole": count}[collective.gives]
        batch = max(1, min(_MAX_BATCH, _BATCH_BYTES // max(1, self._bytes)))
        try:
            self._buffers = [
                (np.empty(taken, plan.element), np.zeros(given, plan.element)) for _ in range(batch)
            ]
        except (MemoryError, ValueError):
            raise UsageError(f"there is not enough memory for {self._bytes} bytes") from None
        self._turn = self._wrong = 0

    def measure(self) -> Row:
        library, batch = self._library, len(self._buffers)
        algorithm = self._warm_up()
        started = time.perf_counter()
        self._sample(batch)
        seconds = float(library.share(np.array([time.perf_counter() - started])).max())
        samples = min(max(int(_SECONDS_A_ROW / seconds), _MIN_SAMPLES), _MAX_SAMPLES)
        calls = self._plan.iters or samples * batch
        starts = np.arange(0, calls, batch)
        lengths = np.diff(starts, append=calls)
        own = np.concatenate([self._sample(int(length)) for length in lengths])
        shared = library.share(np.append(own / 1e3, self._wrong))
        times, wrong = shared[:, :-1], int(shared[:, -1].sum())
        operator = self._plan.operator if COLLECTIVES[self._op].reduces else None
        what = self._op, self._bytes, self._count, self._plan.dtype, operator
        row = Row(*what, library.size, algorithm, wrong)
        row.bound_us = library.bound_us(self._op, self._bytes)
        if not wrong:
            slowest_means = np.add.reduceat(times, starts, axis=1).max(axis=0) / lengths
            p99 = np.percentile(times.max(axis=0), 99)
            row.set_times(float(np.median(slowest_means)), float(p99))
        return row

    def _root(self, turn: int) -> int:
        return turn % self._library.size if self._plan.root is None else self._plan.root

    def _warm_up(self) -> str:
        """Make one call with no barrier after it, and return the name of what ran."""
        x, y = self._buffers[0]
        self._values.fill(x, 0)
        self._library.bind(self._op, x, y, self._root(0))()
        self._wrong += self._values.count_wrong(self._op, x, y, 0, self._root(0))
        return self._library.describe()

    def _sample(self, length: int) -> list[int]:
        """Make `length` calls, check them, and return each one's nanoseconds."""
        library, clock = self._library, time.perf_counter_ns
        turns = list(enumerate(self._buffers[:length], self._turn + 1))
        self._turn += length
        calls = []
        for turn, (x, y) in turns:
            self._values.fill(x, turn)
            call = library.bind(self._op, x, y, self._root(turn))
            # Without a barrier, one-way calls would overlap and show throughput as latency.
            calls.append(_then(call, library.barrier) if COLLECTIVES[self._op].one_way else call)
        library.barrier()  # absorbs the uneven filling
        library.barrier()  # aligns the start
        stamps = [clock()]
        for call in calls:
            call()
            stamps.append(clock())
        library.barrier()  # an early rank's checking must not take a core from a late one
        for turn, (x, y) in turns:
            self._wrong += self._values.count_wrong(self._op, x, y, turn, self._root(turn))
        return [end - start for start, end in itertools.pairwise(stamps)]
