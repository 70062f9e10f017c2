"""The calls that users make, in the paper's terms: C chunks, S steps and R rounds."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property

from plait.cost import units
from plait.cost.pricing import check_size
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES, Collective, collective_named
from plait.synth import exact, frontier
from plait.synth.bounds import Bounds, is_faithful
from plait.synth.packing import OutOfTime
from plait.synth.problem import Problem, paper_factor
from plait.synth.ranking import Ranking
from plait.synth.result import Result, Status
from plait.synth.search import Found, Search
from plait.topology import Topology
from plait.topology.widths import Widths

TIME_LIMIT = 60.0
NBYTES = 64 << 20

_MAX_COUNT = 1 << 20

Progress = Callable[[str], None]


def synthesize(
    collective: str | Collective,
    topology: Topology | str,
    *,
    chunks: int | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    root: int = 0,
    nbytes: int = NBYTES,
    time_limit: float = TIME_LIMIT,
    progress: Progress | None = None,
    fits: Callable[[Schedule], bool] | None = None,
) -> Result:
    """Find a schedule of the paper's C `chunks`, S `steps` and R `rounds`, or rule it out.

    With only one of S and R, the other is as small as it can be. With neither, the schedule is the
    quickest found for a whole vector of `nbytes`, and of those that pass the test `fits` if any
    does. Ctrl-C ends the search, and keeps what it found.

    Given S or R, C is by default the least, and "infeasible" speaks of timetables on the links'
    rounded widths. Given neither, the best built-in is the result if it is over 2% quicker and
    keeps to the links. For pipelined trees, S is their depth. Verifying comes on top of
    `time_limit`, and 512 ranks or more without symmetry may need a longer one.
    """
    request = _Request(collective, topology, root, time_limit, progress)
    check_size(nbytes)
    count = request.count(chunks)
    _check_count("steps", steps)
    _check_count("rounds", rounds)
    if request.is_idle:
        return request.nothing_to_send(count or 1)
    if steps is None and rounds is None:
        return request.quickest(count, nbytes, fits)
    return request.fixed(count, steps, rounds)


def pareto(
    collective: str | Collective,
    topology: Topology | str,
    *,
    most_chunks: int | None = None,
    root: int = 0,
    time_limit: float = TIME_LIMIT,
    progress: Progress | None = None,
) -> list[Result]:
    """The schedules that no other beats in both steps and rounds a chunk, fewest steps first.

    `most_chunks` is the largest C to try: by default 8 a block, or what the bound needs. The list
    is empty if time ran out before the first.
    """
    request = _Request(collective, topology, root, time_limit, progress)
    count = request.count(most_chunks)
    if request.is_idle:
        return [request.nothing_to_send(1)]
    search = request.search
    search.problem.check_size(count or search.problem.granule)
    request.run(lambda: frontier.explore(search, count))
    points = frontier.undominated(search.found)
    return [request.result(each, not search.undecided) for each in points]


class _Request:
    def __init__(
        self,
        collective: str | Collective,
        topology: Topology | str,
        root: int,
        time_limit: float,
        progress: Progress | None,
    ) -> None:
        if not isinstance(time_limit, int | float) or not time_limit > 0:
            raise UsageError(f"the time limit must be a positive number, not {time_limit!r}")
        self._deadline = time.monotonic() + time_limit
        if not isinstance(topology, Topology):
            from plait.formats import load_topology

            topology = load_topology(topology)
        self._collective = collective = collective_named(collective)
        if collective.name in ("scan", "barrier"):
            raise UsageError(f"plait does not synthesize {collective.name}")
        collective.check_group(topology.size, root)
        self._topology, self._root = topology, root * collective.rooted
        self._factor = paper_factor(collective, topology.size)
        self._progress = progress or (lambda _: None)
        self._was_interrupted = False

    @cached_property
    def search(self) -> Search:
        problem = Problem(self._collective, Widths.of(self._topology), self._root)
        return Search(problem, self._deadline, self._progress)

    @property
    def is_idle(self) -> bool:
        """Whether no data has to move."""
        if self._collective.name in COLLECTIVES:
            return self._topology.size == 1
        return not self.search.problem.legs

    def count(self, chunks: int | None) -> int | None:
        """The chunks of a block."""
        _check_count("chunks", chunks)
        if chunks and chunks % self._factor:
            why = f"{self._collective.name} has as many for each of {self._factor} ranks"
            raise UsageError(f"chunks must be a multiple of {self._factor}, not {chunks}: {why}")
        return chunks and chunks // self._factor

    def run(self, work: Callable[[], object]) -> None:
        try:
            with contextlib.suppress(OutOfTime):
                if not self._was_interrupted:
                    work()
        except KeyboardInterrupt:
            self._was_interrupted = True

    def quickest(
        self, count: int | None, nbytes: int, fits: Callable[[Schedule], bool] | None
    ) -> Result:
        ranking = self._ranking(nbytes)
        ranking.planner.check_size(count or 1)
        self.run(lambda: ranking.bounds)
        self.run(lambda: ranking.planner.search(count, self._deadline))
        if not ranking.planner.plans:
            bounds, reason = vars(ranking).get("bounds"), "no schedule was complete"
            return Result(
                "out of time", None, bounds, reason, was_interrupted=self._was_interrupted
            )
        try:
            ranking.price_plans(may_cut=count is None)
        except KeyboardInterrupt:
            if not ranking.offers:
                raise
            self._was_interrupted = True
        self.run(lambda: ranking.try_few_steps(count))
        self.run(lambda: ranking.compare(may_adopt=count is None))
        schedule, seconds, steps, rounds = ranking.best_that(fits) if fits else ranking.best
        chunks, bounds = schedule.programs[0].chunks, ranking.bounds
        return Result(
            "found",
            schedule,
            bounds,
            chunks=chunks * self._factor,
            steps=steps,
            rounds=math.ceil(rounds),
            is_optimal=rounds / chunks <= bounds.rounds_per_chunk and not self._was_interrupted,
            was_interrupted=self._was_interrupted,
            rounds_per_chunk=rounds / chunks,
            seconds=seconds,
            bound=ranking.bound,
            built_in=ranking.rival,
        )

    def fixed(self, chunks: int | None, steps: int | None, rounds: int | None) -> Result:
        search = self.search
        count = chunks or search.problem.granule
        search.problem.check_size(count)
        obstacles: list[str] = []

        def fitting() -> list[Found]:
            return [
                each
                for each in search.found
                if each.steps <= (steps or each.steps)
                and each.timetable.rounds <= (rounds or each.timetable.rounds)
            ]

        def work() -> None:
            obstacles.extend(_obstacles(search.bounds, chunks or 1, steps, rounds))
            if obstacles:
                return
            least = search.bounds.steps
            if search.variables(count, steps or least) > exact.MAX_VARIABLES // 10:
                search.pack(count, lambda: bool(steps and rounds and fitting()))
                if fitting() and steps and rounds:
                    return
            if rounds is None:
                assert steps is not None
                each = range(
                    search.least_rounds(count, steps), search.most_rounds(count, steps) + 1
                )
                search.solve(count, steps, each, or_whole=chunks is None)
            else:
                search.fewest_steps(count, steps, rounds, or_whole=chunks is None)

        self.run(work)
        if obstacles:
            return self._failure("infeasible", obstacles[0])
        if found := fitting():
            best = min(found, key=lambda f: f.ratio if rounds is None else f.steps)
            return self.result(best, not search.undecided)
        if not search.undecided and not self._was_interrupted:
            cause = "the solver proved that the links cannot carry the chunks in time"
            if self._collective.name != "allreduce" and len(search.problem.legs) > 1:
                cause = f"as a reduction and then a copy, {cause}"
            return self._failure("infeasible", cause + "; the bounds allow it, so try more steps")
        if search.variables(count, steps or 1) > exact.MAX_VARIABLES:
            cause = "it is beyond the solver's reach, and the polynomial method needs more"
            return self._failure("out of time", cause)
        return self._failure("out of time", "it was neither solved nor proved infeasible")

    def _ranking(self, nbytes: int) -> Ranking:
        call = self._collective, self._topology, self._root
        return Ranking(*call, nbytes, self._deadline, self._progress)

    @cached_property
    def _is_faithful(self) -> bool:
        return is_faithful(self.search.problem.widths, self._topology)

    @cached_property
    def _bounds(self) -> Bounds | None:
        """The exact search's own hold only for timetables, if its widths are rounded."""
        if "bounds" not in vars(self.search):
            return None
        if self._is_faithful:
            return self.search.bounds
        return self._ranking(NBYTES).bounds_in(self.search.problem.widths.unit)

    def _failure(self, status: Status, reason: str) -> Result:
        if status == "infeasible" and not self._is_faithful:
            unit = units.rate(self.search.problem.widths.unit)
            reason = f"with the links rounded to multiples of {unit}, {reason}"
        return Result(status, None, self._bounds, reason, was_interrupted=self._was_interrupted)

    def nothing_to_send(self, count: int) -> Result:
        result = self.result(Found(self.search.problem.timetable(count, ())), True)
        return result._replace(bounds=Bounds(0, Fraction(0), "", ""))

    def result(self, found: Found, is_optimal: bool) -> Result:
        timetable = found.timetable.pruned()
        counts = found.chunks * self._factor, found.steps, timetable.rounds
        self._progress(f"verifying (C,S,R) = ({','.join(map(str, counts))})")
        schedule = Schedule.of(timetable, "_".join([timetable.collective.name, *map(str, counts)]))
        _ = schedule.proof
        was_interrupted, bounds = self._was_interrupted, self._bounds
        is_optimal &= not was_interrupted
        return Result(
            "found", schedule, bounds, "", *counts, is_optimal, was_interrupted, found.ratio
        )


def _obstacles(bounds: Bounds, chunks: int, steps: int | None, rounds: int | None) -> list[str]:
    found = []
    if min(steps or _MAX_COUNT, rounds or _MAX_COUNT) < bounds.steps:
        found.append(f"it takes {bounds.steps} steps, as {bounds.steps_cause}")
    if rounds and rounds < (least := math.ceil(bounds.rounds_per_chunk * chunks)):
        found.append(f"it takes {least} rounds, for {bounds.rounds_cause}")
    if steps and rounds and rounds < steps:
        found.append("each step takes a round or more")
    return found


def _check_count(what: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, int) or not 1 <= count <= _MAX_COUNT):
        raise UsageError(f"{what} must be a whole number from 1 to {_MAX_COUNT}, not {count!r}")
