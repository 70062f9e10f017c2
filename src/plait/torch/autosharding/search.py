"""Finds the cheapest values of a graph's variables that fit in memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from plait.errors import UsageError
from plait.sharding.integer_program import Terms
from plait.torch.autosharding.choices import Choice
from plait.torch.autosharding.costs import Costs, Setting
from plait.torch.autosharding.layers import Pins
from plait.torch.autosharding.lifetimes import Lifetimes
from plait.torch.autosharding.options import Graph, Scope
from plait.torch.autosharding.tracing import Node, Trace

_GAP, _SECONDS = 5e-3, 30
# The share of the computing that the network's transfers can hide behind. None can at the two ends
# of a pass, and the cores also do the sending.
_HIDING = 0.5


class Solution(NamedTuple):
    choices: Mapping[Node, Choice]
    values: Mapping[Node, Any]
    """Of each node's variable."""
    compute: float
    moves: float
    """Seconds, without those that are hidden behind computing."""
    peak: int


def search(
    trace: Trace, setting: Setting, pins: Pins, memory_limit: int | None, overlaps: bool
) -> Solution:
    """Exact for up to two dimensions. A larger mesh is improved two dimensions at a time."""
    grid, lifetimes = setting.grid, Lifetimes(trace, setting.training, overlaps)
    dims = [dim for dim, ranks in enumerate(grid.sizes) if ranks > 1]
    rounds = [*itertools.combinations(dims, 2)] * 2 if len(dims) > 2 else [tuple(dims)]
    settled: dict[Hashable, Any] = {}
    for free in rounds:
        scope = Scope(free, settled, memory_limit is not None, pins.of_parameters(trace))
        graph = Graph(trace, lifetimes, grid, scope)
        found = []
        for hiding in (0, _HIDING) if overlaps and grid.between_hosts else (0,):
            costs = Costs(graph, lifetimes, setting)
            excluded = (costs.columns[each][index] for each, index in pins.excluded(graph, free))
            # A layer's own exchanges would queue behind the weights, and nothing would be hidden.
            for column in (*excluded, *(costs.blocking if hiding else ())):
                costs.program.bound(column, 0)
            if taken := _Solver(costs, hiding).cheapest(memory_limit):
                found.append(_solution(graph, costs, taken, hiding))
        if not found:
            raise UsageError("no sharding is possible: the pins contradict each other")
        best = min(found, key=lambda each: (_excess(each, memory_limit), each.compute + each.moves))
        values = {graph.options[node].variable: value for node, value in best.values.items()}
        settled = {key: values[each] for key, each in graph.variables.items()}
    if _excess(best, memory_limit):
        advice = f"the smallest limit is {best.peak:,}"
        raise UsageError(f"no sharding fits {memory_limit:,} bytes a rank; {advice}")
    return best


def _excess(solution: Solution, memory_limit: int | None) -> int:
    return 0 if memory_limit is None else max(solution.peak - memory_limit, 0)


def _solution(graph: Graph, costs: Costs, taken: set[int], hiding: float) -> Solution:
    picked = {
        variable: next(index for index, column in enumerate(columns) if column in taken)
        for variable, columns in costs.columns.items()
    }
    compute = _total(costs.compute, taken)
    exposed = max(_total(costs.hideable, taken) - hiding * compute, 0)
    return Solution(
        {node: each.choices[picked[each.variable]] for node, each in graph.options.items()},
        {node: each.variable.values[picked[each.variable]] for node, each in graph.options.items()},
        compute,
        _total(costs.moves, taken) + exposed,
        costs.memory.peak(taken)[1],
    )


def _total(terms: Terms, taken: set[int]) -> float:
    return sum(terms.get(column, 0) for column in taken)


class _Solver:
    """Memory is bounded only at the moments at which some solution has had its peak."""

    def __init__(self, costs: Costs, hiding: float) -> None:
        self._program, self._memory = costs.program, costs.memory
        self._peak, exposed = self._program.real(), self._program.real()
        self._moments: set[int] = set()
        self._unit = 1.0
        columns = costs.compute.keys() | costs.moves.keys()
        # The solver's tolerances are absolute, so the terms are scaled to be near 1 or above.
        scale = 1e3 / (max(costs.compute.values(), default=0) or 1)
        self._time = {c: (costs.compute.get(c, 0) + costs.moves.get(c, 0)) * scale for c in columns}
        if any(costs.hideable.values()):
            excess = {
                c: (costs.hideable.get(c, 0) - hiding * costs.compute.get(c, 0)) * scale
                for c in columns
            }
            self._program.at_most(excess | {exposed: -1}, 0)
            self._time[exposed] = 1

    def cheapest(self, limit: int | None) -> set[int] | None:
        """Or the smallest, if none fits. None if no choices go together."""
        if (taken := self._minimize(self._time)) is None:
            return None
        moment, peak = self._memory.peak(taken)
        if limit is None or peak <= limit:
            return taken
        self._unit = peak / 1e3
        self._bound_at(moment)
        self._program.bound(self._peak, limit / self._unit)
        while (fitting := self._minimize(self._time)) is not None:
            moment, peak = self._memory.peak(fitting)
            if peak <= limit:
                return fitting
            if not self._bound_at(moment):
                break
        self._program.bound(self._peak, 2e3)
        while True:
            taken = self._minimize({self._peak: 1}) or taken
            if not self._bound_at(self._memory.peak(taken)[0]):
                return taken

    def _minimize(self, costs: Terms) -> set[int] | None:
        return self._program.minimize(costs, gap=_GAP, time_limit=_SECONDS)

    def _bound_at(self, moment: int) -> bool:
        """False if it was bounded already."""
        if is_new := moment not in self._moments:
            self._moments.add(moment)
            terms = {column: n / self._unit for column, n in self._memory.at(moment).items()}
            self._program.at_most(terms | {self._peak: -1}, 0)
        return is_new
