"""Which chunks, steps and rounds to try, and in what order. Counts here are those of one leg."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from plait.schedule.timetable import Beat, Timetable
from plait.synth import exact, greedy
from plait.synth.bounds import Bounds, bounds_of
from plait.synth.encoding import count_variables
from plait.synth.problem import Problem, Steps
from plait.synth.routing import OutOfTime
from plait.synth.symmetry import Permutation, group_of

_CHUNKS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_PULLS = (0.3, 0.03, 1.0)
_WORTHWHILE = 1.02
# What a search that has a schedule already will spend on a better one.
_ATTEMPT_SECONDS = 2.0
_ATTEMPT_VARIABLES = 30_000
_MAX_UNDECIDED = 3
_MAX_LINKS_VISITED = 1 << 18
_FRONTIER_SECONDS = 10.0
_BOUND_SECONDS = 5.0


class Found(NamedTuple):
    chunks: int
    timetable: Timetable

    @property
    def steps(self) -> int:
        return len(self.timetable.steps)

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.timetable.rounds, self.chunks)


class Clock(NamedTuple):
    """The paper's price: a time for each step, and for each round of a whole piece."""

    step: float
    round: float

    def time(self, steps: int, ratio: Fraction) -> float:
        return steps * self.step + float(ratio) * self.round


class Search:
    """`found` holds every schedule so far, so that an interruption loses none."""

    def __init__(self, problem: Problem, deadline: float, progress: Callable[[str], None]) -> None:
        self.found: list[Found] = []
        self.undecided = 0
        """Attempts that ended without a proof."""
        self._problem, self._deadline, self._progress = problem, deadline, progress
        self._legs = list({leg.key: leg for leg in problem.legs}.values())
        self._repeats = len(problem.legs)

    def _share_of_time(self) -> float:
        """The seconds that symmetries may take, and bounds too. The search needs the rest."""
        return max((self._deadline - time.monotonic()) / 4, 1)

    @cached_property
    def _groups(self) -> dict[object, list[Permutation]]:
        self._progress("finding symmetries and bounds")
        deadline = time.monotonic() + self._share_of_time()
        return {leg.key: group_of(leg, deadline) for leg in self._legs}

    @cached_property
    def bounds(self) -> list[Bounds]:
        """For each of the problem's legs."""
        seconds = min(self._share_of_time(), _BOUND_SECONDS)
        bounds = {leg.key: bounds_of(leg, self._groups[leg.key], seconds) for leg in self._legs}
        return [bounds[leg.key] for leg in self._problem.legs]

    @property
    def least_steps(self) -> int:
        return max(bounds.steps for bounds in self.bounds)

    @property
    def least_ratio(self) -> Fraction:
        return max(bounds.rounds_per_chunk for bounds in self.bounds)

    def least_rounds(self, chunks: int, steps: int) -> int:
        return max(math.ceil(self.least_ratio * chunks), steps)

    def variables(self, chunks: int, steps: int) -> int:
        return max(count_variables(g, chunks, steps, len(self._groups[g.key])) for g in self._legs)

    def solve(
        self,
        chunks: int,
        steps: int,
        rounds: range,
        seconds: float = math.inf,
        *,
        tidy: bool = True,
    ) -> Found | None:
        """By the exact search. Without `tidy`, steps and rounds that go unused are kept."""
        if not rounds:
            return None
        self._report(f"solving {self._name(chunks, steps, rounds[-1])}")
        deadline = min(self._deadline, time.monotonic() + seconds)
        solutions = {}
        for leg in self._legs:
            answer = exact.solve(leg, self._groups[leg.key], chunks, steps, rounds, deadline)
            self.undecided += not answer.is_proved
            if answer.steps is None:
                return None
            solutions[leg.key] = answer.steps
        return self._keep(chunks, solutions, tidy=tidy)

    def route(self, chunks: int, is_enough: Callable[[], bool] = lambda: False) -> None:
        """By the polynomial method."""
        has_trees = any(len(p.after) > 1 for leg in self._legs for p in leg.pieces.values())
        least = float(self.least_ratio * chunks) + self.least_steps
        for pull in _PULLS[: None if has_trees else 1]:
            self._report(f"routing C={chunks * self._problem.paper_factor}")
            with contextlib.suppress(OutOfTime):
                timings = [
                    greedy.solve(leg, chunks, least, pull, self._deadline) for leg in self._legs
                ]
                for solutions in zip(*timings, strict=True):
                    keys = (leg.key for leg in self._legs)
                    self._keep(chunks, dict(zip(keys, solutions, strict=True)), tidy=False)
            if self.found and is_enough():
                return

    def _keep(self, chunks: int, solutions: dict[object, Steps], *, tidy: bool) -> Found:
        timetable = self._problem.timetable(
            chunks, [solutions[leg.key] for leg in self._problem.legs]
        )
        if tidy:
            timetable, rounds_for = timetable.pruned(), timetable.widths.rounds_for
            steps = (Beat(rounds_for(s.pairs()), s.sends) for s in timetable.steps if s.sends)
            timetable = timetable._replace(steps=tuple(steps))
        self.found.append(Found(chunks, timetable))
        return self.found[-1]

    def _name(self, chunks: int, steps: int, rounds: int) -> str:
        factor, repeats = self._problem.paper_factor, self._repeats
        return f"(C,S,R) = ({chunks * factor},{steps * repeats},{rounds * repeats})"

    def _report(self, doing: str) -> None:
        if best := min(self.found, key=lambda found: found.ratio, default=None):
            chunks = best.chunks * self._problem.paper_factor
            doing += f"; most bandwidth so far ({chunks},{best.steps},{best.timetable.rounds})"
        self._progress(doing)

    def _chunk_counts(self, most: int) -> list[int]:
        counts = {*_CHUNKS, self.least_ratio.denominator}
        return sorted(c for c in counts if c <= min(most, self._problem.most_chunks()))

    def quickest(self, clock: Clock, chunks: int | None = None) -> None:
        """Add schedules until none could be much quicker, or the effort is spent."""
        counts = [chunks] if chunks else self._chunk_counts(_CHUNKS[-1])

        def best() -> float:
            return min((clock.time(f.steps, f.ratio) for f in self.found), default=math.inf)

        def ideal(count: int, steps: int = self.least_steps) -> float:
            ratio = Fraction(self.least_rounds(count, steps), count)
            return self._repeats * clock.time(steps, ratio)

        def improve(count: int) -> None:
            least = self.least_steps
            many = self.least_rounds(count, least)
            undecided = self.undecided
            for steps in sorted({least, least + 1, least + 2, many, many + least - 1}):
                is_small = self.variables(count, steps) <= _ATTEMPT_VARIABLES
                if is_small and self.undecided < undecided + _MAX_UNDECIDED and self.found:
                    spare = best() / self._repeats * (1 - 1e-9) - steps * clock.step
                    most = min(spare / clock.round * count, 2 * many + 2 * least)
                    rounds = range(self.least_rounds(count, steps), math.floor(most) + 1)
                    self.solve(count, steps, rounds, _ATTEMPT_SECONDS)

        def could_gain(count: int) -> bool:
            return ideal(count) * _WORTHWHILE < best() and time.monotonic() < self._deadline

        self.route(counts[0], lambda: best() < 1.1 * ideal(counts[0]))
        in_reach = [
            c for c in counts if self.variables(c, self.least_steps + 1) <= _ATTEMPT_VARIABLES
        ]
        hope = min(map(ideal, in_reach), default=0)
        tried = [count for count in in_reach if ideal(count) < hope * _WORTHWHILE and count <= 12][
            :1
        ]
        for count in tried:
            improve(count)
        visits = sum(len(leg.pieces) * len(leg.widths.links) for leg in self._legs)
        for count in counts[1:]:
            if could_gain(count) and count * visits <= _MAX_LINKS_VISITED:
                self.route(count)
        for count in sorted(set(in_reach) - set(tried), key=ideal):
            if could_gain(count) and self.undecided < _MAX_UNDECIDED:
                improve(count)

    def frontier(self, most_chunks: int | None) -> None:
        """For each number of steps, the fewest rounds a chunk, until no more steps can gain."""
        denominator = self.least_ratio.denominator
        most_chunks = most_chunks or max(8, denominator * (denominator <= 24))
        counts = range(1, min(most_chunks, self._problem.most_chunks()) + 1)
        floor = min(Fraction(self.least_rounds(count, 1), count) for count in counts)
        self.route(1)
        for steps in itertools.count(self.least_steps):
            # The counts that could reach the fewest rounds go first, and spare the others' proofs.
            for count in sorted(counts, key=lambda c: Fraction(self.least_rounds(c, steps), c)):
                least = self.least_rounds(count, steps)
                ratio = self._best_within(steps)
                most = (
                    math.ceil(ratio * count) - 1
                    if ratio
                    else count * self._problem.legs[0].least_sends + steps
                )
                self.solve(count, steps, range(least, most + 1), _FRONTIER_SECONDS)
            self._cut_coarser(steps)
            ratio = self._best_within(steps)
            is_over = ratio and ratio <= max(floor, Fraction(steps + 1, counts[-1]))
            is_beyond = self.variables(1, steps) > exact.MAX_VARIABLES
            if is_over or is_beyond or time.monotonic() > self._deadline:
                self.undecided += not is_over
                return

    def _cut_coarser(self, steps: int) -> None:
        """Try for the same point with fewer chunks."""
        if (ratio := self._best_within(steps)) and ratio != self._best_within(steps - 1):
            known = min(f.chunks for f in self.found if f.ratio == ratio * self._repeats)
            for count in range(ratio.denominator, known, ratio.denominator):
                rounds = range(max(steps, int(ratio * count)), int(ratio * count) + 1)
                if self.solve(count, steps, rounds, _ATTEMPT_SECONDS):
                    return

    def _best_within(self, steps: int) -> Fraction | None:
        ratios = (f.ratio for f in self.found if f.steps <= steps * self._repeats)
        return min((ratio / self._repeats for ratio in ratios), default=None)


def undominated(found: Sequence[Found]) -> list[Found]:
    """From the fewest steps to the fewest rounds a chunk."""
    frontier: list[Found] = []
    for each in sorted(found, key=lambda each: (each.steps, each.ratio, each.chunks)):
        if not frontier or each.ratio < frontier[-1].ratio:
            frontier.append(each)
    return frontier
