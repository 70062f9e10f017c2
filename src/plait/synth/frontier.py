"""The trade between steps and rounds: which points the exact search tries, and in what order."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from fractions import Fraction

from plait.synth import exact
from plait.synth.search import ATTEMPT_SECONDS, Found, Search

_FRONTIER_SECONDS = 10.0


def explore(search: Search, most_chunks: int | None) -> None:
    """For each number of steps, the fewest rounds a chunk, until no more steps can gain.

    Legs have as many steps each. An allreduce of one chunk may have fewer than they need.
    """
    problem, granule, repeats = search.problem, search.problem.granule, len(search.problem.legs)
    ratios = [search.ratios[leg.key] for leg in problem.legs]
    denominator = (max(ratios) * granule).denominator
    most_chunks = most_chunks or granule * max(8, denominator * (denominator <= 24))
    counts = range(granule, min(most_chunks, problem.most_chunks()) + 1, granule)
    fewest = repeats * max(leg.least_steps for leg in problem.legs)

    def least_rounds(count: int, steps: int) -> int:
        return sum(max(math.ceil(ratio * count), steps // repeats) for ratio in ratios)

    search.pack(granule if counts else 1)
    for steps in range(search.bounds.steps, fewest) if search.is_allreduce else ():
        search.solve(1, steps, range(steps, steps + 1), ATTEMPT_SECONDS, same_bits=True)
    floor = min((Fraction(least_rounds(count, 1), count) for count in counts), default=0)
    for steps in itertools.count(fewest, repeats) if counts else ():
        # The counts that could reach the fewest rounds go first, and spare the others' proofs.
        for count in sorted(counts, key=lambda c: Fraction(least_rounds(c, steps), c)):
            ratio = _best_within(search, steps)
            most = math.ceil(ratio * count) - 1 if ratio else search.most_rounds(count, steps)
            rounds = range(least_rounds(count, steps), most + 1)
            search.solve_by_legs(count, steps, rounds, _FRONTIER_SECONDS)
        _cut_coarser(search, steps)
        ratio = _best_within(search, steps)
        is_over = ratio and ratio <= max(floor, Fraction(steps + repeats, counts[-1]))
        is_beyond = search.variables(granule, steps) > exact.MAX_VARIABLES
        if is_over or is_beyond or time.monotonic() > search.deadline:
            search.undecided += not is_over or search.is_allreduce
            return


def _cut_coarser(search: Search, steps: int) -> None:
    """Try for the same point with fewer chunks."""
    if (ratio := _best_within(search, steps)) and ratio != _best_within(search, steps - 1):
        known = min(f.chunks for f in search.found if f.ratio == ratio)
        least = math.lcm(ratio.denominator, search.problem.granule)
        for count in range(least, known, least):
            rounds = range(max(steps, int(ratio * count)), int(ratio * count) + 1)
            if search.solve_by_legs(count, steps, rounds, ATTEMPT_SECONDS):
                return


def _best_within(search: Search, steps: int) -> Fraction | None:
    return min((f.ratio for f in search.found if f.steps <= steps), default=None)


def undominated(found: Sequence[Found]) -> list[Found]:
    """From the fewest steps to the fewest rounds a chunk."""
    frontier: list[Found] = []
    for each in sorted(found, key=lambda each: (each.steps, each.ratio, each.chunks)):
        if not frontier or each.ratio < frontier[-1].ratio:
            frontier.append(each)
    return frontier
