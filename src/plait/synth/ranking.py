"""The quickest schedule for a size: packed trees, or few steps where latency counts."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from plait.cost.bounds import Bound, bottleneck, lower_bound
from plait.cost.candidate import BuiltIn
from plait.cost.candidates import candidates, objection
from plait.cost.model import Profile
from plait.cost.pricing import price_of
from plait.schedule import Schedule
from plait.schedule.agreement import without_last_lane
from plait.schedule.collectives import COLLECTIVES, Collective
from plait.schedule.effort import without_collector
from plait.synth import timing
from plait.synth.bounds import Bounds, as_fraction, is_faithful, name_distance, slowest_intake
from plait.synth.few_steps import Clock, quicker
from plait.synth.planning import MOST_CUT, NEAR, Plan, Planner, handicap
from plait.synth.problem import Problem, paper_factor
from plait.synth.search import Found, Search
from plait.topology import Topology
from plait.topology.widths import Pair, Widths

AS_GOOD = 1.02
"""A schedule must be this many times as quick as a built-in to be worth its file."""

_WIDTHS_UP_TO = 64  # ranks
_ADOPTED_UP_TO = 256
_BALANCING_ERROR = 1e-4
_PRICED_STEPS = 40_000  # of further plans, beside the most promising
_PROMISING = 1.15
_FEW_STEPS_FROM = 1.05  # times what the busiest link takes


class Offer(NamedTuple):
    schedule: Schedule
    seconds: float
    steps: int
    rounds: Fraction

    @property
    def chunks(self) -> int:
        return self.schedule.programs[0].chunks


class Rival(NamedTuple):
    """The quickest built-in algorithm."""

    name: str
    seconds: float


class Ranking:
    """`offers` holds every schedule that has been verified and priced."""

    def __init__(
        self,
        collective: Collective,
        topology: Topology,
        root: int,
        nbytes: int,
        deadline: float,
        progress: Callable[[str], None],
    ) -> None:
        self.offers: list[Offer] = []
        self.rival: Rival | None = None
        self.planner = Planner(collective, topology, root, nbytes, progress)
        self._collective, self._topology, self._root = collective, topology, root
        self._nbytes, self._deadline, self._progress = nbytes, deadline, progress
        self._is_standard = collective.name in COLLECTIVES

    @property
    def best(self) -> Offer:
        return min(self.offers, key=_rank)

    def best_that(self, fits: Callable[[Schedule], bool]) -> Offer:
        """If none `fits`, not even of the plans with the fewest chunks, the `best`."""
        refused: list[Offer] = []
        for plan in None, *sorted(self.planner.plans.values(), key=lambda plan: -plan.steps):
            if plan and plan.chunks < min(each.chunks for each in refused):
                self._offer_plan(plan)
            for offer in sorted(self.offers, key=_rank):
                if offer not in refused:
                    self._progress(f"writing {offer.schedule.name}")
                    if fits(offer.schedule):
                        return offer
                    refused.append(offer)
        return self.best

    @cached_property
    def _search(self) -> Search:
        problem = Problem(self._collective, Widths.of(self._topology), self._root)
        return Search(problem, self._deadline, self._progress)

    @cached_property
    def _unit(self) -> float:
        """The bandwidth at which a chunk takes one round."""
        topology = self._topology
        if topology.size <= _WIDTHS_UP_TO or not self._is_standard:
            return self._search.problem.widths.unit
        return topology.unit or float(topology.network(cores=True).bandwidths.min())

    @cached_property
    def bounds(self) -> Bounds:
        self._progress("finding the bottleneck")
        if not self._is_standard and is_faithful(self._search.problem.widths, self._topology):
            return self._search.bounds
        return self.bounds_in(self._unit)

    def bounds_in(self, unit: float) -> Bounds:
        """For the topology's own bandwidths, which its widths may round."""
        collective, topology = self._collective, self._topology
        if not self._is_standard:
            seconds, cause = slowest_intake(collective, topology)
        elif cut := bottleneck(collective.name, topology, self._root):
            seconds = cut.seconds_a_byte * (topology.size if collective.per_rank else 1)
            cause = cut.cause
        else:
            seconds, cause = 0.0, ""
        steps, source, target = self.planner.demands.farthest
        return Bounds(
            steps, as_fraction(seconds * unit), name_distance(steps, source, target), cause
        )

    @cached_property
    def bound(self) -> Bound | None:
        if not self._is_standard:
            return None
        return lower_bound(self._collective.name, self._topology, self._nbytes, self._root)

    def price_plans(self, *, may_cut: bool) -> None:
        planner = self.planner
        plans, spare = planner.shortlist(may_cut=may_cut), _PRICED_STEPS
        first = next(plan for plan in plans if plan.copies == 1)
        seconds = self._offer_plan(first)
        for plan in (plan for plan in plans if plan is not first):
            is_promising = planner.score(plan) < _PROMISING * planner.score(first)
            if is_promising and plan.steps <= spare and time.monotonic() < self._deadline:
                spare -= plan.steps
                self._offer_plan(plan)
        # Where the window of slices is too short for the latency, more chunks put more in flight.
        plan, spare = first, 2 * _PRICED_STEPS * may_cut
        while seconds > NEAR * planner.score(first) and time.monotonic() < self._deadline:
            plan, before = plan._replace(copies=2 * plan.copies), seconds
            if (spare := spare - plan.steps) < 0 or plan.chunks > MOST_CUT:
                return
            if NEAR * (seconds := self._offer_plan(plan)) > before:
                return

    def try_few_steps(self, chunks: int | None) -> None:
        """A timetable sends what crosses a link in a step as one message, and has no lanes."""
        topology, collective = self._topology, self._collective
        blocks = topology.size if collective.per_rank else 1
        best, block_bytes = self.best, max(self._nbytes / blocks, 1)
        wire = best.rounds / best.chunks * block_bytes / self._unit
        if topology.size > _WIDTHS_UP_TO or best.seconds < _FEW_STEPS_FROM * wire:
            return
        search = self._search
        problem = search.problem
        for plan in sorted(self.planner.plans.values(), key=lambda plan: plan.trees)[:2]:
            steps = timing.by_levels(problem.widths, plan.trees, self.planner.routes(plan))
            if steps and plan.steps <= _PRICED_STEPS:
                self._offer_found(Found(problem.timetable(plan.trees, steps)))
        links = (topology.link(*pair) for pair in problem.widths.links)
        latency = max(link.latency for link in links if link)
        clock = Clock(latency + 2 * topology.processor.tcp_overhead, block_bytes / self._unit)
        for found in quicker(search, clock, lambda: self.best.seconds, chunks):
            self._offer_found(found)

    def compare(self, *, may_adopt: bool) -> None:
        """Find the `rival`. If it is quicker, and keeps to the links, it is offered too."""
        name, topology = self._collective.name, self._topology
        priced: list[tuple[float, int, BuiltIn]] = []
        for each in candidates(name, topology, self._root) if self._is_standard else ():
            if isinstance(each, BuiltIn) and not objection(each, must_round_once=False):
                self._progress(f"pricing the built-in {each.name}")
                priced.append((self._seconds(Profile(each, topology)), len(priced), each))
        if not priced:
            return
        seconds, _, quickest = min(priced)
        self.rival = Rival(quickest.name, seconds)
        if may_adopt and topology.size <= _ADOPTED_UP_TO:
            for seconds, _, each in sorted(priced):
                if seconds * AS_GOOD < self.best.seconds:
                    self._offer_built_in(each)

    def _offer_built_in(self, built_in: BuiltIn) -> None:
        programs = [built_in.runnable(rank) for rank in range(built_in.size)]
        if built_in.algorithm.needs_agreement:
            programs = list(map(without_last_lane, programs))
        pairs = {
            (program.rank, peer.rank)
            for program in programs
            for lane in itertools.chain(*program.phases)
            for step in program.unroll(lane)
            for peer in step.to
        }
        if all(self._topology.link(*pair) for pair in pairs):
            name = f"{built_in.collective}_as_{built_in.name}"
            self._offer(Schedule(name, self._collective, programs, self._root))

    def _offer_plan(self, plan: Plan) -> float:
        rounds = as_fraction(plan.packing.busiest * plan.copies * self._unit)
        name = self._announce(plan.chunks, plan.packing.depth, math.ceil(rounds))
        with without_collector():
            schedule = Schedule(name, self._collective, self.planner.programs(plan), self._root)
            schedule.wiring = self._wiring(plan)
            self._offer(schedule, plan.packing.depth, rounds)
        return self.offers[-1].seconds

    def _wiring(self, plan: Plan) -> dict[Pair, int] | None:
        """For laying it on the same links under other numbers. Switches' ports are no pairs."""
        if self._topology.size > _WIDTHS_UP_TO or self._topology.switches:
            return None
        widths, routes = self._search.problem.widths.links, list(self.planner.routes(plan))
        pairs = {pair for route in routes for pair in route.inward.items()}
        pairs |= {pair[::-1] for route in routes for pair in route.outward.items()}
        return {pair: widths[pair] for pair in sorted(pairs) if pair in widths}

    def _offer_found(self, found: Found) -> None:
        timetable = found.timetable.pruned()
        name = self._announce(timetable.chunks, found.steps, timetable.rounds)
        schedule = Schedule.of(timetable, name)
        if schedule.proof.identical_bits:  # a job would not choose any other
            self._offer(schedule, found.steps, Fraction(timetable.rounds))

    def _announce(self, chunks: int, steps: int, rounds: int) -> str:
        factor = paper_factor(self._collective, self._topology.size)
        counts = [str(each) for each in (chunks * factor, steps, rounds)]
        self._progress(f"verifying and pricing (C,S,R) = ({','.join(counts)})")
        return "_".join([self._collective.name, *counts])

    def _offer(self, schedule: Schedule, steps: int = 0, rounds: Fraction | None = None) -> None:
        """Steps and rounds that are not given are the cost model's."""
        _ = schedule.proof
        profile = Profile(schedule, self._topology)
        if schedule.timetable is None:  # switches can split a chunk, which the packing does not
            loads = (load.chunks / wire.bandwidth for wire, load in profile.wires().items())
            priced = as_fraction(max(loads, default=0) * self._unit)
            least = self.bounds.rounds_per_chunk * profile.chunks
            if rounds is None or (self._topology.switches and priced < rounds):
                rounds = least if priced < least * (1 + _BALANCING_ERROR) else priced
        offer = Offer(
            schedule, self._seconds(profile), steps or profile.rounds, rounds or Fraction(0)
        )
        self.offers.append(offer)

    def _seconds(self, profile: Profile) -> float:
        return price_of(profile, self._nbytes, Bound(0, "")).seconds


def _rank(offer: Offer) -> float:
    return offer.seconds * handicap(offer.chunks)
