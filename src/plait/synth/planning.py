"""How many trees to pack for a size, and how finely to cut the data among them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from plait.errors import UsageError
from plait.schedule.collectives import Collective
from plait.schedule.steps import Program
from plait.synth.demands import Demands
from plait.synth.forest import Route, programs_of
from plait.synth.packing import Packing, passes
from plait.topology import Topology

MAX_RANKS = 2048
MAX_STEPS = 1 << 21
"""In the programs of all ranks."""

NEAR = 1.012
"""So near the bound, more trees are not tried."""

MOST_CUT = 256
"""The chunks of a block, beyond which trees are not copied."""

_NEAR_ENOUGH = 1.022  # once the usual effort is spent
_USUAL_SECONDS = 3.0
_USUAL_STEPS = 70_000  # more take longer to verify and to price than to find
_SLOW_TO_FILL = 1.05
_SHALLOW = 12  # times the usual weight of depth, where the pipeline is slow to fill
_MOST_TREES = 128
_FEW_ROOTS = (1, 2, 4, 8, 16)
_DOUBLING_MUST_GAIN = 0.003
_MESSAGE_BYTES = 128 << 10  # the engine slices longer chunks
_LEAST_CUT_BYTES = 16 << 10  # shorter messages cost more on a real host than a link table says
_FRAMING_BYTES = 130


def handicap(chunks: int) -> float:
    """A factor on the price, so that more chunks must earn their longer programs and files."""
    return 1 + _DOUBLING_MUST_GAIN * math.log2(chunks)


class Plan(NamedTuple):
    packing: Packing
    shifts: list[list[int]]
    trees: int
    """For each block."""
    copies: int = 1
    """Of each tree. Shorter messages fill a pipeline sooner."""

    @property
    def chunks(self) -> int:
        return self.trees * self.copies

    @property
    def steps(self) -> int:
        """In the programs of all ranks."""
        each = sum(1 + len(route.inward) + len(route.outward) for route in self.packing.routes)
        return each * len(self.shifts) * self.copies


class Planner:
    """`plans` holds the best packing for each number of trees, so an interruption loses none."""

    def __init__(
        self,
        collective: Collective,
        topology: Topology,
        root: int,
        nbytes: int,
        progress: Callable[[str], None],
    ) -> None:
        self.plans: dict[tuple[int, bool], Plan] = {}
        self.demands = Demands(collective, topology, root)
        self._collective, self._topology, self._root = collective, topology, root
        self._size = size = topology.size
        self._blocks = size if collective.per_rank else 1
        self._block_bytes = max(nbytes / self._blocks, 1)
        self._progress = progress
        self._said = -math.inf
        if size > MAX_RANKS:
            raise UsageError(f"{topology!r} is too large for synthesis: the limit is {MAX_RANKS}")

    def check_size(self, chunks: int) -> None:
        _check_steps(chunks * self.demands.least_steps)

    def search(self, chunks: int | None, deadline: float) -> None:
        """Add plans until more trees could gain little. `chunks` fixes those of a block."""
        self._began, self._deadline = time.monotonic(), deadline
        granule = self._size if self._collective.name == "allreduce" else 1
        if chunks:
            self._pack(chunks)
        elif granule * self.demands.least_steps <= MAX_STEPS:
            self._refine(granule)
        for trees in () if chunks else _FEW_ROOTS:  # an allreduce needs no tree for each rank
            if trees < granule and not (self.plans and self._is_done(trees, self._ideal(trees))):
                self._pack(trees)
        best = min(self.plans.values(), key=self.score)
        wire = best.packing.busiest * self._block_bytes / best.trees * handicap(best.trees)
        is_deep = best.packing.depth > 2 and self.score(best) > _SLOW_TO_FILL * wire
        if is_deep and best.steps <= _USUAL_STEPS:
            self._pack(best.trees, is_shallow=True)

    def _refine(self, granule: int) -> None:
        most = min(_MOST_TREES, 2 * _USUAL_STEPS // (granule * self.demands.least_steps))
        counts = [granule * count for count in range(2, most + 1)]
        trees, idle = granule, 0
        last = self._pack(trees)
        while idle < 2 and self._gap() > self._tolerance():
            best = self._best_time()
            if last.packing.busiest > self.demands.goal(trees) * NEAR:
                counts = [count for count in counts if count >= 2 * trees]
            counts = [
                count
                for count in counts
                if count > trees
                and not self._is_done(count, self._ideal(count))
                and last.steps * count <= 2 * _USUAL_STEPS * trees
            ]
            if not counts:
                break
            trees = min(counts, key=lambda count: self._ideal(count) * handicap(count))
            last = self._pack(trees)
            idle = idle + 1 if self._best_time() >= best else 0

    def _tolerance(self) -> float:
        return NEAR if time.monotonic() < self._began + _USUAL_SECONDS else _NEAR_ENOUGH

    def _best_time(self) -> float:
        return min(self.score(plan) for plan in self.shortlist())

    def _is_done(self, trees: int, seconds: float) -> bool:
        return seconds * handicap(trees) >= self._best_time()

    def _ideal(self, trees: int) -> float:
        """Seconds, with the shortest chain that any plan has had."""
        plans = self.plans.values()
        chunk = self._block_bytes / trees
        message = min(chunk, _LEAST_CUT_BYTES)
        wire = self.demands.goal(trees) * chunk * (1 + _FRAMING_BYTES / min(chunk, _MESSAGE_BYTES))
        wire += self._settling(self.demands.goal(trees), min(chunk, _MESSAGE_BYTES))
        return wire + min(each.packing.latency + each.packing.chain * message for each in plans) / 2

    def _settling(self, busiest: float, message: float) -> float:
        """Where all ranks start at once, the levels take turns until the first slice is through."""
        return busiest * message / 2 if self.demands.is_symmetric else 0.0

    def _gap(self) -> float:
        """Of the best plan's busiest link, as a factor."""
        least = min(plan.packing.busiest / plan.trees for plan in self.plans.values())
        return least / self.demands.bound if self.demands.bound else math.inf

    def _pack(self, trees: int, *, is_shallow: bool = False) -> Plan:
        fabric, demands, each = self.demands.for_trees(trees)
        chunk = self._block_bytes / trees
        finite = fabric.bandwidths[fabric.bandwidths < math.inf]
        message = min(chunk, _MESSAGE_BYTES if self._blocks > 1 else 4 * _LEAST_CUT_BYTES)
        hop = float(fabric.latencies.mean() + message * np.mean(1 / finite)) + self._overhead
        doing = f"packing {trees} tree{'s' * (trees != 1)} a block"
        key, shifts = (trees, is_shallow), fabric.shifts.tolist()
        self._say(doing, at_once=True)
        for packing in passes(
            fabric,
            demands,
            each,
            goal=self.demands.goal(trees),
            hop=hop / chunk * (_SHALLOW if is_shallow else 1),
            deadline=self._deadline,
            progress=lambda where: self._say(f"{doing}, {where}"),
        ):
            self.plans[key] = plan = Plan(packing, shifts, trees)
            is_near = packing.busiest <= self.demands.bound * trees * _NEAR_ENOUGH
            fills_soon = packing.depth * hop < (NEAR - 1) * packing.busiest * chunk
            if is_near and fills_soon and self._tolerance() > NEAR:
                break
        return plan

    def _say(self, doing: str, *, at_once: bool = False) -> None:
        if at_once or time.monotonic() > self._said + 1:
            self._said = time.monotonic()
            so_far = self.plans and self.demands.bound
            self._progress(doing + (f"; {1 / self._gap():.1%} of the bound" if so_far else ""))

    @property
    def _overhead(self) -> float:
        processor, topology = self._topology.processor, self._topology
        is_shared = topology.host_count == 1 and topology.shared_memory
        return 2 * (processor.shm_overhead if is_shared else processor.tcp_overhead)

    def score(self, plan: Plan) -> float:
        """A rough price, for choosing the few plans that the cost model sees."""
        packing, chunk = plan.packing, self._block_bytes / plan.chunks
        message = min(chunk, _MESSAGE_BYTES)
        wire = packing.busiest * plan.copies * chunk * (1 + _FRAMING_BYTES / message)
        core = plan.steps / self._size * chunk / message * self._overhead
        fill = packing.latency + packing.chain * message + packing.depth * self._overhead
        if packing.depth > 2:
            fill += self._settling(packing.busiest * plan.copies, message)
        return (max(wire, core) + fill) * handicap(plan.chunks)

    def shortlist(self, *, may_cut: bool = True) -> list[Plan]:
        """The plans, also with the numbers of copies that could gain, the most promising first."""
        plans = list(self.plans.values())
        for plan in plans if may_cut else ():  # The list grows.
            cut = plan._replace(copies=2 * plan.copies)
            while self._may_cut(cut) and self.score(cut) >= self.score(plan):
                cut = cut._replace(copies=2 * cut.copies)
            plans += [cut] * self._may_cut(cut)
        return sorted(plans, key=self.score)

    def _may_cut(self, plan: Plan) -> bool:
        is_long = self._block_bytes / plan.chunks >= _LEAST_CUT_BYTES
        return is_long and plan.chunks <= MOST_CUT and plan.steps <= _USUAL_STEPS

    def routes(self, plan: Plan) -> Iterator[Route]:
        size, per_rank = self._size, len(self._collective.per_rank)
        for route in plan.packing.routes * plan.copies:
            yield route
            for places in plan.shifts[1:]:
                target, source = divmod(route.piece, size)
                pieces = 0, places[source], places[target] * size + places[source]
                yield route.moved(pieces[per_rank], places)

    def programs(self, plan: Plan) -> list[Program]:
        _check_steps(plan.steps)
        return programs_of(self._collective, self._size, self._root, plan.chunks, self.routes(plan))


def _check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise UsageError(
            f"its programs take {steps:,} steps or more, and the limit is {MAX_STEPS:,}"
        )
