"""Time one library's collectives from inside a rank.

A sample is a batch of calls, each on its own freshly written buffer, so that no library profits
from data left in a peer's cache. Writing and checking happen outside the clock.

A rooted collective takes another root at each call, unless the plan fixes one.
"""

from __future__ import annotations

import itertools
import time

import numpy as np

import plait
from plait.bench import limit
from plait.bench.libraries import Library
from plait.bench.plan import COLLECTIVES, Plan, Row
from plait.bench.values import Values
from plait.errors import UsageError

_BATCH_BYTES, _MAX_BATCH = 256 << 10, 32
_MIN_SAMPLES, _MAX_SAMPLES = 5, 1000
_SECONDS_A_ROW = 0.05


def measure(library: Library, plan: Plan) -> list[Row]:
    """Return the same rows on every rank."""
    values = Values(plan.element, plan.operator, library.rank, library.size)
    rows = []
    for op in plan.ops:
        for count in plan.counts(op, library.size):
            rows.append(row := _Case(library, plan, values, op, count).measure())
            if plan.with_limit:
                row.limit_us = limit.measure_us(library, op, row.bytes)
    return rows


class _Case:
    def __init__(self, library: Library, plan: Plan, values: Values, op: str, count: int) -> None:
        self._library, self._plan, self._values = library, plan, values
        self._op, self._count, self._bytes = op, count, count * plan.element.itemsize
        collective, part = COLLECTIVES[op], count // library.size
        taken = part if collective.takes_part else count
        given = {"in place": 0, "part": part, "whole": count}[collective.gives]
        batch = max(1, min(_MAX_BATCH, _BATCH_BYTES // max(1, self._bytes)))
        empty = plait.empty if plan.arrays == "shared" else np.empty
        try:
            self._buffers = [
                (empty(taken, plan.element), empty(given, plan.element)) for _ in range(batch)
            ]
        except (MemoryError, ValueError):
            raise UsageError(f"there is not enough memory for {self._bytes} bytes") from None
        for _, y in self._buffers:
            y.fill(0)  # recycled memory may hold an earlier case's right result
        self._turn = self._wrong = 0

    def measure(self) -> Row:
        library, batch = self._library, len(self._buffers)
        algorithm = self._warm_up()
        started = time.perf_counter()
        self._sample(batch)
        seconds = float(library.share(np.array([time.perf_counter() - started])).max())
        samples = min(max(int(_SECONDS_A_ROW / seconds), _MIN_SAMPLES), _MAX_SAMPLES)
        calls = self._plan.iters or samples * batch
        lengths = np.diff(np.arange(0, calls, batch), append=calls).tolist()
        # Reading the clock is a good part of a small call, so single calls are timed apart.
        means = [self._sample(length)[0] / length for length in lengths]
        singles = means
        if batch > 1:
            singles = [each for length in lengths for each in self._sample(length, singly=True)]
        shared = library.share(np.array([*means, *singles, self._wrong], float))
        slowest_us, wrong = shared[:, :-1].max(axis=0) / 1e3, int(shared[:, -1].sum())
        operator = self._plan.operator if COLLECTIVES[self._op].reduces else None
        what = self._op, self._bytes, self._count, self._plan.dtype, operator
        row = Row(*what, library.size, algorithm, wrong, arrays=self._plan.arrays)
        row.network = library.describe_network()
        row.bound_us = library.bound_us(self._op, self._bytes)
        if not wrong:
            median = np.median(slowest_us[: len(means)])
            row.set_times(float(median), float(np.percentile(slowest_us[len(means) :], 99)))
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

    def _sample(self, length: int, *, singly: bool = False) -> list[float]:
        """Make `length` calls and check them. Return the nanoseconds of all, or else of each."""
        library, clock = self._library, time.perf_counter_ns
        turns = list(enumerate(self._buffers[:length], self._turn + 1))
        self._turn += length
        calls = []
        for turn, (x, y) in turns:
            self._values.fill(x, turn)
            calls.append(library.bind(self._op, x, y, self._root(turn)))
            if COLLECTIVES[self._op].one_way:  # or they would overlap, and seem to have no latency
                calls.append(library.barrier)
        step = len(calls) // length if singly else len(calls)
        spans = [calls[start : start + step] for start in range(0, len(calls), step)]
        library.barrier()  # absorbs the uneven filling
        library.barrier()  # aligns the start
        stamps = [clock()]
        for span in spans:
            for call in span:
                call()
            stamps.append(clock())
        library.barrier()  # an early rank's checking must not take a core from a late one
        for turn, (x, y) in turns:
            self._wrong += self._values.count_wrong(self._op, x, y, turn, self._root(turn))
        return [end - start for start, end in itertools.pairwise(stamps)]
