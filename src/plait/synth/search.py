"""The exact search for given chunks, steps and rounds, and all that it has found.

Chunks are those of a block, and steps and rounds those of all legs together.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from plait.schedule.timetable import Beat, Timetable
from plait.synth import exact, timing
from plait.synth.bounds import Bounds, bounds_of, rounds_of_leg
from plait.synth.encoding import count_variables
from plait.synth.packing import OutOfTime
from plait.synth.problem import Leg, Problem, Steps
from plait.synth.symmetry import Permutation, group_of

ATTEMPT_SECONDS = 1.5
"""What a search that has a schedule already will spend on a better one."""

_BOUND_SECONDS = 5.0


class Found(NamedTuple):
    timetable: Timetable

    @property
    def chunks(self) -> int:
        return self.timetable.chunks

    @property
    def steps(self) -> int:
        return len(self.timetable.steps)

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.timetable.rounds, self.chunks)


class Search:
    """`found` holds every schedule so far, so that an interruption loses none."""

    def __init__(self, problem: Problem, deadline: float, progress: Callable[[str], None]) -> None:
        self.problem = problem
        self.found: list[Found] = []
        self.undecided = 0
        """Attempts that ended without a proof."""
        self.deadline, self._progress = deadline, progress
        self._answers: dict[tuple[object, int, int, range], exact.Answer] = {}
        self.is_allreduce = problem.collective.name == "allreduce"

    def _share_of_time(self) -> float:
        """The seconds that symmetries may take, and bounds too. The search needs the rest."""
        return max((self.deadline - time.monotonic()) / 4, 1)

    @cached_property
    def _legs(self) -> dict[object, Leg]:
        """The different ones."""
        return {leg.key: leg for leg in self.problem.legs}

    @cached_property
    def _groups(self) -> dict[object, list[Permutation]]:
        self._progress("finding symmetries and bounds")
        deadline = time.monotonic() + self._share_of_time()
        return {key: group_of(leg, deadline) for key, leg in self._legs.items()}

    @cached_property
    def bounds(self) -> Bounds:
        group = self._groups[self.problem.legs[0].key]
        return bounds_of(self.problem, group, min(self._share_of_time(), _BOUND_SECONDS))

    @cached_property
    def ratios(self) -> dict[object, Fraction]:
        """Each leg's fewest rounds for a chunk of a block."""
        if len(self.problem.legs) == 1:
            return dict.fromkeys(self._legs, self.bounds.rounds_per_chunk)
        seconds = min(self._share_of_time(), _BOUND_SECONDS)
        return {
            key: rounds_of_leg(leg, self._groups[key], seconds)[0] / self.problem.granule
            for key, leg in self._legs.items()
        }

    def least_rounds(self, chunks: int, steps: int) -> int:
        return max(math.ceil(self.bounds.rounds_per_chunk * chunks), steps)

    def most_rounds(self, chunks: int, steps: int) -> int:
        """More are of no use."""
        return chunks * sum(leg.least_sends for leg in self.problem.legs) * steps + steps

    def variables(self, chunks: int, steps: int) -> int:
        """Of the largest leg's model."""
        each, steps = -(-chunks // self.problem.granule), -(-steps // len(self.problem.legs))
        legs, groups = self._legs.items(), self._groups
        return max(count_variables(leg, each, steps, len(groups[key])) for key, leg in legs)

    def solve(
        self,
        chunks: int,
        steps: int,
        rounds: range,
        seconds: float = math.inf,
        *,
        tidy: bool = True,
        same_bits: bool = False,
        or_whole: bool = False,
    ) -> Found | None:
        """With the fewest of `rounds`. Without `tidy`, steps and rounds that go unused are kept.

        With `same_bits`, an allreduce must give them to all ranks. With `or_whole`, one that is not
        made of legs has a single chunk.
        """
        deadline, undecided = min(self.deadline, time.monotonic() + seconds), self.undecided
        best = self.solve_by_legs(chunks, steps, rounds, seconds, tidy=tidy)
        if not self.is_allreduce or not rounds:
            return best
        if best and (or_whole or same_bits or best.timetable.rounds <= rounds[0]):
            self.undecided += best.timetable.rounds > rounds[0]
            return best
        if best:
            rounds = range(rounds.start, best.timetable.rounds)
            deadline = min(deadline, time.monotonic() + ATTEMPT_SECONDS)
        if or_whole:
            chunks = 1
            rounds = range(steps, rounds.stop) if len(rounds) > 1 else rounds
        self._report_solving(chunks, steps, rounds)
        solution, is_proved = exact.solve_allreduce(
            self.problem.widths, chunks, steps, rounds, deadline, same_bits=same_bits
        )
        self.undecided = undecided + (not is_proved)
        return self._keep(chunks, solution, tidy=tidy) if solution else best

    def fewest_steps(self, chunks: int, steps: int | None, rounds: int, *, or_whole: bool) -> None:
        """In just these `rounds`, and in just these `steps` if they are given."""
        own = range(rounds, rounds + 1)
        if steps:
            self.solve(chunks, steps, own, tidy=False, or_whole=or_whole)
            return
        tries = range(self.bounds.steps, rounds + 1)
        for each in tries:
            if self.solve_by_legs(chunks, each, own, math.inf, tidy=False):
                tries = range(tries.start, each)
                break
            if self.undecided:
                break
        seconds = ATTEMPT_SECONDS if self.found else math.inf
        if self.is_allreduce and or_whole and self.found:
            self.undecided += bool(tries)  # one of a single chunk may take fewer
        elif self.is_allreduce:
            any(self.solve(chunks, s, own, seconds, tidy=False, or_whole=or_whole) for s in tries)

    def solve_by_legs(
        self, chunks: int, steps: int, rounds: range, seconds: float, *, tidy: bool = True
    ) -> Found | None:
        if not rounds or chunks % self.problem.granule:
            return None
        self._report_solving(chunks, steps, rounds)
        deadline = min(self.deadline, time.monotonic() + seconds)
        solution, is_proved = self._by_legs(chunks, steps, rounds, deadline)
        self.undecided += not is_proved
        return self._keep(chunks, solution, tidy=tidy) if solution else None

    def _report_solving(self, chunks: int, steps: int, rounds: range) -> None:
        chunks *= self.problem.paper_factor
        self._report(
            f"solving (C,S,R) = ({chunks},{steps},{rounds[0]}{' or more' * (len(rounds) > 1)})"
        )

    def _by_legs(self, chunks: int, steps: int, rounds: range, deadline: float) -> exact.Answer:
        """Two legs share the steps and rounds equally if they can, and else in any way."""
        legs = self.problem.legs

        def solve(leg: Leg, steps: int, least: int, most: int) -> exact.Answer:
            own = range(max(least, steps, math.ceil(self.ratios[leg.key] * chunks)), most + 1)
            key = leg.key, chunks // self.problem.granule, steps, own
            if not own or steps < leg.least_steps:
                return exact.Answer(None, True)
            if key not in self._answers or not self._answers[key].is_proved:
                share = (deadline - time.monotonic()) / len(legs)
                group = self._groups[leg.key]
                self._answers[key] = exact.solve(leg, group, *key[1:], time.monotonic() + share)
            return self._answers[key]

        if len(legs) == 1:
            only, is_proved = solve(legs[0], steps, rounds[0], rounds[-1])
            return exact.Answer(only and self.problem.joined([only]), is_proved)
        best, is_proved, least, most = None, True, rounds[0], rounds[-1]
        if least == most and steps % 2 == most % 2 == 0:
            first = solve(legs[0], steps // 2, most // 2, most // 2).steps
            if first and (second := solve(legs[1], steps // 2, most // 2, most // 2).steps):
                return exact.Answer(self.problem.joined([first, second]), True)
        for early in sorted(range(1, steps), key=lambda early: abs(2 * early - steps)):
            spare = max(steps - early, math.ceil(self.ratios[legs[1].key] * chunks))
            first, is_least = solve(legs[0], early, 0, most - spare)
            is_proved &= is_least
            if first and least <= most:
                used = sum(step.rounds for step in first)
                second, is_least = solve(legs[1], steps - early, least - used, most - used)
                is_proved &= is_least
                if second:
                    best = self.problem.joined([first, second])
                    most = sum(step.rounds for step in best) - 1
            if least > most:
                return exact.Answer(best, True)
        return exact.Answer(best, is_proved)

    def pack(self, chunks: int, is_enough: Callable[[], bool] = lambda: False) -> None:
        """By the polynomial method."""
        each, rest = divmod(chunks, self.problem.granule)
        if rest:
            return
        self._report(f"packing C={chunks * self.problem.paper_factor}")
        timings = [
            timing.timings(leg, each, float(self.ratios[key] * chunks), self.deadline)
            for key, leg in self._legs.items()
        ]
        with contextlib.suppress(OutOfTime):
            for solutions in zip(*timings, strict=False):
                by_key = dict(zip(self._legs, solutions, strict=True))
                steps = self.problem.joined([by_key[leg.key] for leg in self.problem.legs])
                self._keep(chunks, steps, tidy=False)
                if is_enough():
                    return

    def _keep(self, chunks: int, steps: Steps, *, tidy: bool) -> Found:
        timetable = self.problem.timetable(chunks, steps)
        if tidy:
            timetable, rounds_for = timetable.pruned(), timetable.widths.rounds_for
            beats = (Beat(rounds_for(s.pairs()), s.sends) for s in timetable.steps if s.sends)
            timetable = timetable._replace(steps=tuple(beats))
        self.found.append(Found(timetable))
        return self.found[-1]

    def _report(self, doing: str) -> None:
        if best := min(self.found, key=lambda found: found.ratio, default=None):
            chunks = best.chunks * self.problem.paper_factor
            doing += f"; most bandwidth so far ({chunks},{best.steps},{best.timetable.rounds})"
        self._progress(doing)
