"""The calls that users make, in the paper's terms: C chunks, S steps and R rounds."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from fractions import Fraction
from typing import Literal, NamedTuple

from plait.cost.pricing import check_size
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.timetable import Beat, Timetable
from plait.synth import exact
from plait.synth.bounds import Bounds
from plait.synth.problem import Problem
from plait.synth.search import Clock, Found, Search, undominated
from plait.topology import Topology
from plait.topology.widths import Widths

TIME_LIMIT = 60.0
NBYTES = 64 << 20

_MAX_COUNT = 1 << 20
_STEP_SECONDS = 30e-6  # a step's system calls, beside the latency of its links
_LARGER_CUT_MUST_GAIN = 0.002

Status = Literal["found", "infeasible", "out of time"]
Progress = Callable[[str], None]


class Result(NamedTuple):
    """The outcome of a search."""

    status: Status
    schedule: Schedule | None
    """Verified, link capacities included."""
    bounds: Bounds | None
    """With chunks counted for a block. None only if Ctrl-C came before they were known."""
    reason: str = ""
    """Why there is no schedule."""
    chunks: int = 0
    steps: int = 0
    rounds: int = 0
    is_optimal: bool = False
    """Proved, for what was left open. On a frontier: for the chunks that were tried."""
    was_interrupted: bool = False
    """Whether Ctrl-C ended the search."""

    @property
    def rounds_per_chunk(self) -> Fraction:
        """Of a block."""
        return Fraction(self.rounds, self.schedule.programs[0].chunks if self.schedule else 1)

    @property
    def gap(self) -> float:
        """How much longer than the bound it takes, as a share of that, where latency is nothing."""
        least = self.bounds.rounds_per_chunk if self.bounds else 0
        return float(self.rounds_per_chunk / least - 1) if least and self.schedule else 0.0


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
) -> Result:
    """Find a schedule of the paper's C `chunks`, S `steps` and R `rounds`, or rule it out.

    With only one of S and R, the other is as small as it can be. With neither, the schedule is the
    quickest found for a whole vector of `nbytes`. Ctrl-C ends the search, and keeps what it found.
    """
    request = _Request(collective, topology, root, time_limit, progress)
    check_size(nbytes)
    count = request.count(chunks)
    steps, rounds = request.share("steps", steps), request.share("rounds", rounds)
    if not request.problem.legs:
        return request.nothing_to_send(count or 1)
    if steps is None and rounds is None:
        return request.quickest(count, nbytes)
    return request.fixed(count or 1, steps, rounds)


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

    `most_chunks` is the largest C to try. The list is empty if time ran out before the first.
    """
    request = _Request(collective, topology, root, time_limit, progress)
    count = request.count(most_chunks)
    if not request.problem.legs:
        return [request.nothing_to_send(1)]
    search = request.search
    request.run(lambda: search.frontier(count))
    return [request.result(each, not search.undecided) for each in undominated(search.found)]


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
        deadline = time.monotonic() + time_limit
        if not isinstance(topology, Topology):
            from plait.formats import load_topology

            topology = load_topology(topology)
        self._topology = topology
        self._progress = progress or (lambda _: None)
        self._was_interrupted = False
        self.problem = Problem(collective_named(collective), Widths.of(topology), root)
        self.search = Search(self.problem, deadline, self._progress)

    def count(self, chunks: int | None) -> int | None:
        """The chunks of a leg's piece."""
        name, factor = self.problem.collective.name, self.problem.paper_factor
        count = _divided("chunks", chunks, factor, f"{name} has as many for each of {factor} ranks")
        self.problem.check_size(count or 1)
        return count

    def share(self, what: str, total: int | None) -> int | None:
        """A leg's steps or rounds."""
        why = f"{self.problem.collective.name} is made of two halves that have as many each"
        return _divided(what, total, max(len(self.problem.legs), 1), why)

    def run(self, work: Callable[[], object]) -> None:
        self._was_interrupted = True
        with contextlib.suppress(KeyboardInterrupt):
            work()
            self._was_interrupted = False

    def quickest(self, count: int | None, nbytes: int) -> Result:
        problem, topology = self.problem, self._topology
        links = (topology.link(*pair) for pair in problem.widths.links)
        latency = max(link.latency for link in links if link)
        pieces = topology.size if problem.collective.per_rank else problem.granule
        clock = Clock(latency + _STEP_SECONDS, max(nbytes, 1) / pieces / problem.widths.unit)
        self.run(lambda: self.search.quickest(clock, count))

        def price(found: Found) -> float:
            penalty = 1 + _LARGER_CUT_MUST_GAIN * math.log2(found.chunks)
            return clock.time(found.steps, found.ratio) * penalty

        if not self.search.found:
            return self._failure("out of time", "no schedule was complete")
        best = min(self.search.found, key=price)
        return self.result(best, best.ratio == sum(b.rounds_per_chunk for b in self.search.bounds))

    def fixed(self, count: int, steps: int | None, rounds: int | None) -> Result:
        search, repeats = self.search, len(self.problem.legs)
        obstacles: list[str] = []

        def fitting() -> list[Found]:
            return [
                each
                for each in search.found
                if each.steps <= repeats * (steps or each.steps)
                and each.timetable.rounds <= repeats * (rounds or each.timetable.rounds)
            ]

        def work() -> None:
            obstacles.extend(self._obstacles(count, steps, rounds))
            if obstacles:
                return
            least = search.least_steps
            if search.variables(count, steps or least) > exact.MAX_VARIABLES // 10:
                search.route(count, lambda: bool(fitting()))
                if fitting() and steps and rounds:
                    return
            if rounds is None:
                assert steps is not None
                most = count * max(leg.least_sends for leg in self.problem.legs) * steps
                search.solve(
                    count, steps, range(search.least_rounds(count, steps), most + steps + 1)
                )
                return
            for each in [steps] if steps else range(least, rounds + 1):
                if (
                    search.solve(count, each, range(rounds, rounds + 1), tidy=False)
                    or search.undecided
                ):
                    return

        self.run(work)
        if obstacles:
            return self._failure("infeasible", obstacles[0])
        if found := fitting():
            best = min(found, key=lambda f: f.timetable.rounds if rounds is None else f.steps)
            return self.result(best, not search.undecided)
        if not search.undecided and not self._was_interrupted:
            cause = "the solver proved that the links cannot carry the chunks in time"
            return self._failure("infeasible", cause + "; the bounds allow it, so try more steps")
        if search.variables(count, steps or 1) > exact.MAX_VARIABLES:
            cause = "it is beyond the solver's reach, and the polynomial method needs more"
            return self._failure("out of time", cause)
        return self._failure("out of time", "it was neither solved nor proved infeasible")

    def _obstacles(self, count: int, steps: int | None, rounds: int | None) -> list[str]:
        repeats, found = len(self.problem.legs), []
        for bounds in self.search.bounds:
            if min(steps or _MAX_COUNT, rounds or _MAX_COUNT) < bounds.steps:
                found.append(f"it takes {repeats * bounds.steps} steps, as {bounds.steps_cause}")
            if rounds and rounds < (least := math.ceil(bounds.rounds_per_chunk * count)):
                found.append(f"it takes {repeats * least} rounds, for {bounds.rounds_cause}")
        if steps and rounds and rounds < steps:
            found.append("each step takes a round or more")
        return found

    def _bounds(self) -> Bounds | None:
        if "bounds" not in vars(self.search):
            return None
        each = self.search.bounds
        ratio = sum((b.rounds_per_chunk for b in each), Fraction(0)) / self.problem.granule
        return each[0]._replace(steps=sum(b.steps for b in each), rounds_per_chunk=ratio)

    def _failure(self, status: Status, reason: str) -> Result:
        if status == "infeasible" and len(self.problem.legs) > 1:
            reason = f"as a reduction and then a copy with equal halves, {reason}"
        return Result(status, None, self._bounds(), reason, was_interrupted=self._was_interrupted)

    def nothing_to_send(self, count: int) -> Result:
        problem = self.problem
        steps: tuple[Beat, ...] = ()
        empty = Timetable(
            problem.collective, problem.root, count * problem.granule, steps, problem.widths
        )
        return self.result(Found(count, empty), True)._replace(
            bounds=Bounds(0, Fraction(0), "", "")
        )

    def result(self, found: Found, is_optimal: bool) -> Result:
        chunks, timetable = found.chunks * self.problem.paper_factor, found.timetable.pruned()
        counts = chunks, found.steps, timetable.rounds
        self._progress(f"verifying (C,S,R) = ({','.join(map(str, counts))})")
        schedule = Schedule.of(timetable, "_".join([timetable.collective.name, *map(str, counts)]))
        _ = schedule.proof
        is_optimal &= not self._was_interrupted
        return Result(
            "found", schedule, self._bounds(), "", *counts, is_optimal, self._was_interrupted
        )


def _divided(what: str, total: int | None, parts: int, why: str) -> int | None:
    if total is None:
        return None
    if not isinstance(total, int) or not 1 <= total <= _MAX_COUNT:
        raise UsageError(f"{what} must be a whole number from 1 to {_MAX_COUNT}, not {total!r}")
    if total % parts:
        raise UsageError(f"{what} must be a multiple of {parts}, not {total}: {why}")
    return total // parts
