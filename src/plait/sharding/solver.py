"""Chooses an option for each operator by an integer program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait.errors import UsageError
from plait.sharding.graph import Need, Operator, Option, Rates, gradient_of
from plait.sharding.integer_program import IntegerProgram, Terms
from plait.sharding.layout import Layout
from plait.sharding.placements import Partial
from plait.sharding.planning import plan
from plait.topology import Topology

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
    """The cheapest assignment, or the best found in time. `pins` gives operators' options.

    "Cheapest" is to within 0.01%.
    """
    operators, pricer = _pinned(operators, pins or {}), Pricer(topology, rates)
    program = _Program(operators, pricer, time_limit)
    if memory_limit is not None:
        least = program.minimize(program.memory)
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
        self._program, self._time_limit = IntegerProgram(), time_limit
        self._options = {
            each.name: dict(zip(self._program.choice(len(each.options)), each.options, strict=True))
            for each in operators
        }
        options = {column: o for own in self._options.values() for column, o in own.items()}
        self.memory = {column: option.memory for column, option in options.items()}
        self.microseconds = {column: pricer.compute(o) * 1e6 for column, o in options.items()}
        consumers: dict[str, list[dict[int, Need]]] = defaultdict(list)
        for each in operators:
            for position, name in enumerate(each.inputs):
                own = self._options[each.name]
                consumers[name].append({column: o.needs[position] for column, o in own.items()})
        for each in operators:
            self._add_moves(each, consumers[each.name], pricer)

    def _add_moves(self, producer: Operator, needs: list[dict[int, Need]], pricer: Pricer) -> None:
        gives = {column: option.output for column, option in self._options[producer.name].items()}
        moves = self._program.moves(gives, needs, lambda *m: pricer.edge(producer, *m) < math.inf)
        self.microseconds |= {
            column: pricer.edge(producer, *m) * 1e6 for m, column in moves.items()
        }

    def limit_memory(self, limit: int) -> None:
        # The solver's tolerance grows with the bound, so bytes count above each operator's least.
        extra: dict[int, int] = {}
        for own in self._options.values():
            least = min(option.memory for option in own.values())
            limit -= least
            extra |= {column: option.memory - least for column, option in own.items()}
        unit = math.gcd(*extra.values()) or 1
        self._program.at_most({column: n // unit for column, n in extra.items()}, limit // unit)

    def minimize(self, costs: Terms) -> dict[str, Option]:
        taken = self._program.minimize(costs, gap=_GAP, time_limit=self._time_limit)
        if taken is None:
            raise UsageError(
                "no sharding is possible: some option needs a Partial that nothing gives"
            )
        return {
            name: next(option for column, option in own.items() if column in taken)
            for name, own in self._options.items()
        }
