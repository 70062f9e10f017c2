"""Finds the fastest ways of copying on this machine, by timing each on two cores.

Each question is a contest between a default, which is fair on any processor, and its rivals. A
rival wins only by a margin, and only by times that repeat, so noise leaves the default.
"""

import contextlib
import math
import mmap
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from plait import _engine
from plait._engine import CopyMethod, TrialPattern
from plait.cost.tuning import GENERIC_CPU, Cpu, KiB, MiB

_LONGEST_BYTES = 32 * MiB
MEMORY_BYTES = _engine.trial_memory_bytes(_LONGEST_BYTES)
_ROUNDS_TO_KEEP_DEFAULT, _ROUNDS_TO_OUST_DEFAULT, _MOST_ROUNDS = 2, 4, 8
_REPEATS_WITHIN = 1.12
_MARGIN = 0.95
_CLEAR_MARGIN = 0.85
# A sender must wait until it has been read, which a trial does not count.
_PEER_READ_MARGIN = 0.9
# A trial lacks the engine's work for each slice, so it flatters short slices.
_SHORT_SLICE_MARGIN = 0.7
# Arrays from one heap often lie so, and some processors' `rep movsb` then takes four times as long.
_AWKWARD_SKEW = 16

_Way = TypeVar("_Way")


class CpuProfile(NamedTuple):
    """None of it changes a result. The defaults are those of native/kernels/cpu_profile.hpp."""

    uncached_copy: CopyMethod = CopyMethod.interleaved_non_temporal
    cached_copy: CopyMethod = CopyMethod.interleaved
    copies_after_reducing: bool = False
    cpu: Cpu = GENERIC_CPU


class Trial(NamedTuple):
    """As in native/kernels/copy_trial.hpp."""

    pattern: TrialPattern
    array_bytes: int
    slice_bytes: int
    skew: int
    staging_copy: CopyMethod
    output_copy: CopyMethod
    copies_after_reducing: bool = False


class Contests:
    """Runs trials by turns, on two cores, until `time.monotonic()` passes the deadline."""

    def __init__(self, cores: Sequence[int], deadline: float) -> None:
        self.are_settled = True
        """Whether every contest so far had times that repeat."""
        self._cores = cores
        self._deadline = deadline
        memory = mmap.mmap(-1, MEMORY_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # as NumPy does for long arrays
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(memory, np.uint8)

    def seconds_of(self, trial: Trial) -> float:
        """Infinite if time is up, or if the system forbids it."""
        if (left := self._deadline - time.monotonic()) <= 0:
            return math.inf
        runs = 1 if trial.array_bytes >= _LONGEST_BYTES else 2  # the first fills the caches
        return _engine.time_trial(self._memory, self._cores, runs, left, *trial)

    def winner(self, ways: Mapping[_Way, Sequence[Trial]], margin: float = _MARGIN) -> _Way:
        """The first way is the default."""
        default = next(iter(ways))
        times: dict[_Way, list[float]] = {way: [] for way in ways}
        for rounds in range(1, _MOST_ROUNDS + 1):
            # Both orders take turns, or a core that is speeding up would favour the last way.
            for way in ways if rounds % 2 else reversed(list(ways)):
                rates = [self.seconds_of(trial) / trial.array_bytes for trial in ways[way]]
                times[way] = sorted([*times[way], sum(rates)])
            fastest = min(times, key=lambda way: times[way][0])
            winner = fastest if times[fastest][0] < margin * times[default][0] else default
            needed = _ROUNDS_TO_KEEP_DEFAULT if winner == default else _ROUNDS_TO_OUST_DEFAULT
            if rounds >= needed and _repeats(times[winner]) and _repeats(times[default]):
                return winner
        self.are_settled = False
        return default


def _repeats(ascending: Sequence[float]) -> bool:
    return ascending[1] < _REPEATS_WITHIN * ascending[0]


def measure(contests: Contests, *, peer_memory: bool) -> CpuProfile:
    """What matters most comes first, since time may run out."""
    _fault_pages_in(contests, 4 * MiB)
    cached = contests.winner(
        {
            way: _short_alltoalls(way, GENERIC_CPU.cached_message_bytes)
            for way in (CopyMethod.interleaved, CopyMethod.vector_loop, CopyMethod.memcpy)
        }
    )
    message_bytes = contests.winner(
        {size: _short_alltoalls(cached, size) for size in (256 * KiB, 128 * KiB)},
        _SHORT_SLICE_MARGIN,
    )
    allreduce = Trial(TrialPattern.allreduce, 2 * MiB, message_bytes, 0, cached, cached)
    copies_after = contests.winner(
        {after: [allreduce._replace(copies_after_reducing=after)] for after in (False, True)},
        _CLEAR_MARGIN,
    )

    staged = _short_alltoalls(cached, message_bytes)
    read = [each._replace(pattern=TrialPattern.peer_read, slice_bytes=512 * KiB) for each in staged]
    stages_cached_slowly = peer_memory and contests.winner(
        {False: staged, True: read}, _PEER_READ_MARGIN
    )

    def long(pattern: TrialPattern, array_bytes: int, output_copy: CopyMethod) -> Trial:
        slice_bytes = MiB if pattern == TrialPattern.peer_read else 256 * KiB
        return Trial(pattern, array_bytes, slice_bytes, _AWKWARD_SKEW, cached, output_copy)

    def fastest(size: int, *ways: CopyMethod) -> CopyMethod:
        trials = {way: [long(TrialPattern.staged, size, way)] for way in ways}
        return contests.winner(trials, _CLEAR_MARGIN)

    _fault_pages_in(contests, _LONGEST_BYTES)
    non_temporal = CopyMethod.interleaved_non_temporal, CopyMethod.non_temporal
    threshold = GENERIC_CPU.uncached_from_bytes
    while threshold > 4 * MiB and fastest(threshold // 2, cached, *non_temporal) != cached:
        threshold //= 2
    is_default = threshold == GENERIC_CPU.uncached_from_bytes
    if is_default and fastest(threshold, *non_temporal, cached) == cached:
        threshold *= 2

    ways = *non_temporal, cached
    uncached = contests.winner(
        {way: [long(TrialPattern.mapped, _LONGEST_BYTES, way)] for way in ways}
    )
    stages_slowly = peer_memory and contests.winner(
        {
            False: [long(TrialPattern.staged, _LONGEST_BYTES, uncached)],
            True: [long(TrialPattern.peer_read, _LONGEST_BYTES, uncached)],
        },
        _CLEAR_MARGIN,
    )
    cpu = Cpu(threshold, message_bytes, stages_slowly, stages_cached_slowly)
    return CpuProfile(uncached, cached, copies_after, cpu)


def _fault_pages_in(contests: Contests, array_bytes: int) -> None:
    """In a virtual machine, doing so for the longest arrays can take all the time there is."""
    loop = CopyMethod.interleaved
    contests.seconds_of(Trial(TrialPattern.staged, array_bytes, 256 * KiB, 0, loop, loop))


def _short_alltoalls(way: CopyMethod, slice_bytes: int) -> list[Trial]:
    return [
        Trial(TrialPattern.staged, array_bytes, slice_bytes, skew, way, way)
        for array_bytes, skew in ((MiB, _AWKWARD_SKEW), (4 * MiB, 2 * KiB))
    ]
