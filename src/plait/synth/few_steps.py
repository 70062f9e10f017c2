"""A short exact search for schedules that beat packed trees, where latency counts."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from plait.synth.search import ATTEMPT_SECONDS, Found, Search

_CHUNKS = (1, 2, 3, 4, 6, 8, 12)
_WORTHWHILE = 1.02
_ATTEMPT_VARIABLES = 30_000
_ALL_ATTEMPTS_SECONDS = 4.0


class Clock(NamedTuple):
    """The paper's price: a time for each step, and for each round of a whole block."""

    step: float
    round: float

    def time(self, steps: int, ratio: Fraction) -> float:
        return steps * self.step + float(ratio) * self.round


def quicker(
    search: Search, clock: Clock, to_beat: Callable[[], float], chunks: int | None
) -> Iterator[Found]:
    """Schedules of few steps that could take fewer seconds, as far as a short search goes."""
    problem = search.problem
    search.deadline = min(search.deadline, time.monotonic() + _ALL_ATTEMPTS_SECONDS)
    counts = [chunks] if chunks else [problem.granule * count for count in _CHUNKS]
    fewest = sum(leg.least_steps for leg in problem.legs)
    tries = [(c, fewest + more * len(problem.legs)) for c in counts for more in range(3)]
    tries = [each for each in tries if search.variables(*each) <= _ATTEMPT_VARIABLES]
    if search.is_allreduce and chunks in (None, 1):
        tries.append((1, (problem.widths.size - 1).bit_length()))

    def ideal(count: int, steps: int) -> float:
        return clock.time(steps, Fraction(search.least_rounds(count, steps), count))

    for count, steps in sorted(tries, key=lambda each: ideal(*each)):
        spare = (to_beat() / _WORTHWHILE - steps * clock.step) / clock.round * count
        least = search.least_rounds(count, steps)
        rounds = range(least, math.floor(min(spare, 4 * least)) + 1)
        if time.monotonic() < search.deadline and (
            found := search.solve(count, steps, rounds, ATTEMPT_SECONDS, same_bits=True)
        ):
            yield found
            to_beat = functools.partial(min, to_beat(), clock.time(found.steps, found.ratio))
