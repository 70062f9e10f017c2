"""Chooses an option for each operator by an integer program. It needs the extra `solve`.

Each edge has a variable for each pair of what its producer gives and its consumer needs, which
keeps the linear relaxation tight. Consumers that need the same of one producer share the move.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plait.errors import Timeout, UsageError
from plait.sharding.graph import Need, Operator, Option, Rates, gradient_of
from plait.sharding.layout import Layout
from plait.sharding.placements import Partial
from plait.sharding.planning import plan
from plait.topology import Topology
from plait.utils.extras import require_extra

_GAP = 1e-4


class Solution(NamedTuple):
    choices: dict[str, Option]
    compute: float
    moves: float
    """Seconds."""
    memory: int


class Pricer:
    def __init__(self, topology: Topology, rates: Rates) -> None:
        self._topology, self._rates = topology, rates
        self._known: dict[object, float] = {}

    def compute(self, option: Option) -> float:
        return option.flops / self._rates.flops + option.traffic / self._rates.traffic

    def edge(self, producer: Operator, given: Layout, need: Need) -> float:
        """Forward and backward. It is infinite where a Partial would have to be made."""
        seconds = self._move(producer, given, need.layout)
        if producer.has_gradient:
            gradient = need.gradient or gradient_of(need.layout)
            seconds += self._move(producer, gradient, gradient_of(given))
        return seconds

    def _move(self, producer: Operator, source: Layout, target: Layout) -> float:
        if source == target:
            return 0
        pairs = zip(source.placements, target.placements, strict=False)
        if any(isinstance(after, Partial) and after != before for before, after in pairs):
            return math.inf
        if (key := (producer.shape, producer.dtype, source, target)) not in self._known:
            self._known[key] = (
                plan(*key).price(self._topology, fresh=True).seconds + self._rates.move
            )
        return self._known[key]

    def total(self, operators: Sequence[Operator], choices: Mapping[str, Option]) -> Solution:
        by_name = {each.name: each for each in operators}
        moves = {
            pair
            for each in operators
            for pair in zip(each.inputs, choices[each.name].needs, strict=True)
        }
        return Solution(
            dict(choices),
            math.fsum(map(self.compute, choices.values())),
            math.fsum(self.edge(by_name[name], choices[name].output, need) for name, need in moves),
            sum(option.memory for option in choices.values()),
        )


def solve(
    operators: Sequence[Operator],
    topology: Topology,
    rates: Rates,
    *,
    pins: Mapping[str, str] | None = None,
    memory_limit: int | None = None,
    time_limit: float = 60,
) -> Solution:
    """The cheapest assignment, or the best found in time. `pins` gives operators' options."""
    require_extra("the sharding solver", "ortools", "solve")
    operators, pricer = _pinned(operators, pins or {}), Pricer(topology, rates)
    program = _Program(operators, pricer, time_limit)
    if memory_limit is not None:
        least = program.minimize({v: option.memory for v, option in program.options})
        if (smallest := pricer.total(operators, least).memory) > memory_limit:
            advice = f"the smallest limit is {smallest:,}"
            raise UsageError(f"no sharding fits {memory_limit:,} bytes a rank; {advice}")
        program.limit_memory(memory_limit)
    return pricer.total(operators, program.minimize(program.microseconds))


def _pinned(operators: Sequence[Operator], pins: Mapping[str, str]) -> list[Operator]:
    seen: dict[str, Operator] = {}
    for each in operators:
        if each.name in seen or not all(name in seen for name in each.inputs):
            raise UsageError(
                f"operator {each.name!r} needs a name of its own, and its inputs before it"
            )
        if any(len(option.needs) != len(each.inputs) for option in each.options):
            raise UsageError(f"each option of {each.name!r} needs a layout for each of its inputs")
        options = tuple(o for o in each.options if pins.get(each.name, o.name) == o.name)
        if not options:
            valid = ", ".join(option.name for option in each.options)
            raise UsageError(
                f"{each.name!r} has no option {pins.get(each.name)!r}; choose from {valid}"
            )
        seen[each.name] = each._replace(options=options)
    for name in pins.keys() - seen.keys():
        raise UsageError(f"there is no operator {name!r} to pin")
    return list(seen.values())


class _Program:
    def __init__(self, operators: Sequence[Operator], pricer: Pricer, time_limit: float) -> None:
        from ortools.linear_solver import pywraplp

        self._solver = solver = pywraplp.Solver.CreateSolver("SCIP")
        solver.SetTimeLimit(int(time_limit * 1000))
        self._parameters = pywraplp.MPSolverParameters()
        self._parameters.SetDoubleParam(self._parameters.RELATIVE_MIP_GAP, _GAP)
        self._chosen = {
            each.name: [(solver.BoolVar(""), o) for o in each.options] for each in operators
        }
        self.options = [pair for own in self._chosen.values() for pair in own]
        self.microseconds = {v: pricer.compute(option) * 1e6 for v, option in self.options}
        self._moves: dict[tuple[str, Layout, Need], Any] = {}
        by_name = {each.name: each for each in operators}
        for each in operators:
            self._row(1, 1, {variable: 1 for variable, _ in self._chosen[each.name]})
            for position, name in enumerate(each.inputs):
                self._edge(by_name[name], each, position, pricer)

    def _edge(self, producer: Operator, consumer: Operator, position: int, pricer: Pricer) -> None:
        gives: dict[Layout, dict[Any, float]] = defaultdict(dict)
        needs: dict[Need, dict[Any, float]] = defaultdict(dict)
        for variable, option in self._chosen[producer.name]:
            gives[option.output][variable] = -1
        for variable, option in self._chosen[consumer.name]:
            needs[option.needs[position]][variable] = -1
        for layout, giving in gives.items():
            for need, needing in needs.items():
                if (seconds := pricer.edge(producer, layout, need)) == math.inf:
                    continue
                both = self._solver.NumVar(0, 1, "")
                giving[both] = needing[both] = 1
                if seconds:
                    if (key := (producer.name, layout, need)) not in self._moves:
                        self._moves[key] = self._solver.NumVar(0, 1, "")
                        self.microseconds[self._moves[key]] = seconds * 1e6
                    self._row(0, 1, {self._moves[key]: 1, both: -1})
        for terms in (*gives.values(), *needs.values()):
            self._row(0, 0, terms)

    def _row(self, least: float, most: float, terms: Mapping[Any, float]) -> None:
        row = self._solver.Constraint(least, most)
        for variable, coefficient in terms.items():
            row.SetCoefficient(variable, coefficient)

    def limit_memory(self, limit: int) -> None:
        # The solver's tolerance grows with the bound, so bytes count above each operator's least.
        extra: dict[Any, int] = {}
        for own in self._chosen.values():
            least = min(option.memory for _, option in own)
            limit -= least
            extra |= {variable: option.memory - least for variable, option in own}
        unit = math.gcd(*extra.values()) or 1
        self._row(0, limit // unit, {variable: size // unit for variable, size in extra.items()})

    def minimize(self, costs: Mapping[Any, float]) -> dict[str, Option]:
        solver, objective = self._solver, self._solver.Objective()
        objective.Clear()
        for variable, cost in costs.items():
            objective.SetCoefficient(variable, cost)
        status = solver.Solve(self._parameters)
        if status == solver.INFEASIBLE:
            raise UsageError(
                "no sharding is possible: some option needs a Partial that nothing gives"
            )
        if status not in (solver.OPTIMAL, solver.FEASIBLE):
            raise Timeout("the sharding solver found nothing within its time limit")
        return {
            name: max(own, key=lambda pair: pair[0].solution_value())[1]
            for name, own in self._chosen.items()
        }
