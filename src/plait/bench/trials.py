"""Time several algorithms by turns on a group, to set beside their prices."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from plait.bench.plan import COLLECTIVES, require
from plait.errors import UsageError
from plait.runtime import shared_arrays
from plait.runtime.group import Algorithm, Group

_BATCH_BYTES, _MAX_BATCH = 256 << 10, 32
_MAX_TURNS = 301
# Longer than a traffic shaper's burst lasts, which would flatter a single call.
_SAMPLE_SECONDS_ON_A_NETWORK = 0.015


def measure(
    group: Group,
    collective: str,
    nbytes: int,
    algorithms: Sequence[Algorithm],
    *,
    root: int = 0,
    seconds: float = 0.1,
    shared: bool = False,
) -> list[float]:
    """The median seconds of a call with each algorithm, on its slowest rank. All ranks call it.

    `nbytes` is the whole vector of float32, and `seconds` roughly the time spent on each. The data
    is freshly written. A one-way call is followed by a barrier, whose own time is taken off.
    With `shared`, the arrays are those of `plait.empty`.
    """
    require("collective", collective, tuple(COLLECTIVES))
    trial = _Trial(group, collective, nbytes, root, shared)
    for algorithm in algorithms:  # it connects the ranks
        _Trial(group, collective, 0, root).sample(algorithm, 1, 1)
    samples, shapes = [], []
    for algorithm in algorithms:
        once = trial.sample(algorithm, 1, 1)
        batch, repeats = trial.batch, 1
        if group.topology.host_count > 1:
            batch = min(batch, int(_SAMPLE_SECONDS_ON_A_NETWORK / once) + 1)
            repeats = int(_SAMPLE_SECONDS_ON_A_NETWORK / (once * batch)) + 1
        # The first call touches new memory, and counts only if it is too slow for that to matter.
        is_slow = once > 5 * seconds
        turns = 0 if is_slow else min(max(int(seconds / (once * batch * repeats)), 3), _MAX_TURNS)
        samples.append([once] if is_slow else [])
        shapes.append((turns, batch, repeats))
    for turn in range(max((turns for turns, _, _ in shapes), default=0)):
        for algorithm, times, (turns, batch, repeats) in zip(
            algorithms, samples, shapes, strict=True
        ):
            if turn < turns:
                times.append(trial.sample(algorithm, batch, repeats))
    medians = [statistics.median(times) for times in samples]
    if not COLLECTIVES[collective].one_way:
        return medians
    [barrier] = measure(group, "barrier", 0, [None], seconds=seconds / 4)
    return [max(median - barrier, median / 4) for median in medians]


class _Trial:
    def __init__(
        self, group: Group, collective: str, nbytes: int, root: int, shared: bool = False
    ) -> None:
        self._group, self._collective, self._root = group, collective, root
        kind = COLLECTIVES[collective]
        count = -(-nbytes // 4)
        part = -(-count // group.size)
        whole = count if kind.gives == "in place" else part * group.size
        taken = part if kind.takes_part else whole
        given = {"in place": 0, "part": part, "whole": whole}[kind.gives]
        self.batch = max(1, min(_MAX_BATCH, _BATCH_BYTES // max(1, nbytes)))
        try:
            empty = shared_arrays.empty if shared else np.empty
            self._buffers = [(empty(taken, "f4"), empty(given, "f4")) for _ in range(self.batch)]
            for x, y in self._buffers:
                x[:] = y[:] = 0
        except (MemoryError, ValueError):
            raise UsageError(f"there is not enough memory for {nbytes} bytes") from None

    def _bind(self, x: object, y: object, algorithm: Algorithm) -> list[Callable[[], object]]:
        group, kind = self._group, COLLECTIVES[self._collective]
        method = getattr(group, self._collective)
        out = None if kind.gives == "in place" else y
        if self._collective == "barrier":
            return [lambda: method(algorithm=algorithm)]
        if not kind.one_way:
            return [lambda: method(x, out=out, algorithm=algorithm)]
        if self._collective == "scan":
            return [lambda: method(x, algorithm=algorithm), group.barrier]
        return [lambda: method(x, out=out, root=self._root, algorithm=algorithm), group.barrier]

    def sample(self, algorithm: Algorithm, batch: int, repeats: int) -> float:
        group, calls = self._group, []
        for x, y in self._buffers[:batch]:
            np.multiply(x, 0, out=x)
            calls += self._bind(x, y, algorithm)
        group.barrier()
        group.barrier()
        start = time.perf_counter()
        for call in calls * repeats:
            call()
        elapsed = np.array([time.perf_counter() - start])
        return float(group.allreduce(elapsed, op="max")[0]) / (batch * repeats)
