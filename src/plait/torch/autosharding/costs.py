"""The time and the memory of a training step, as sums over the columns of an integer program."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from plait.sharding.graph import Rates
from plait.sharding.integer_program import IntegerProgram, Terms
from plait.torch.autosharding.choices import Choice
from plait.torch.autosharding.lifetimes import Lifetimes, Span
from plait.torch.autosharding.options import Graph, Variable
from plait.torch.autosharding.rates import MovePrices
from plait.torch.autosharding.splits import (
    Grid,
    Need,
    Split,
    gradient_of,
    is_exchange,
    most_elements,
)
from plait.torch.autosharding.tracing import Node

# Forward, and the two products of backward.
_PASSES = 3
# How often an update reads or writes a parameter's bytes: as plain SGD does, and more for each of
# the optimizer's states, of which torch's Adam has two.
_UPDATE_PASSES, _STATE_PASSES = 3, 8


class Setting(NamedTuple):
    grid: Grid
    rates: Rates
    prices: MovePrices
    training: bool
    optimizer_states: int
    accumulates: bool


class _Give(NamedTuple):
    split: Split
    regathers: bool


_Moves = Mapping[tuple[_Give, Need], int]


class Memory:
    """Tensors whose bytes depend on the columns, each held for some spans of time."""

    def __init__(self, end: int) -> None:
        self._end = end
        self._tensors: dict[Hashable, tuple[Terms, list[Span]]] = {}

    def hold(self, key: Hashable, span: Span, sizes: Callable[[], Terms]) -> None:
        if key not in self._tensors:
            self._tensors[key] = {column: n for column, n in sizes().items() if n}, []
        self._tensors[key][1].append(span)

    def at(self, moment: int) -> dict[int, float]:
        terms: dict[int, float] = defaultdict(float)
        for sizes, spans in self._tensors.values():
            if count := sum(first <= moment <= last for first, last in spans):
                for column, size in sizes.items():
                    terms[column] += count * size
        return terms

    def peak(self, taken: set[int]) -> tuple[int, int]:
        """Its moment and its bytes."""
        changes = np.zeros(self._end + 2)
        for sizes, spans in self._tensors.values():
            size = sum(sizes.get(column, 0) for column in taken)
            for first, last in spans:
                changes[first] += size
                changes[last + 1] -= size
        held = changes.cumsum()
        return int(held.argmax()), round(held.max())


class Costs:
    def __init__(self, graph: Graph, lifetimes: Lifetimes, setting: Setting) -> None:
        self._graph, self._lifetimes, self._setting = graph, lifetimes, setting
        self.program, self.memory = IntegerProgram(), Memory(lifetimes.end)
        variables = dict.fromkeys(each.variable for each in graph.options.values())
        self.columns: dict[Variable, list[int]] = {
            each: self.program.choice(len(each.values)) for each in variables
        }
        self.compute: dict[int, float] = defaultdict(float)
        self.moves: dict[int, float] = defaultdict(float)
        self.hideable: dict[int, float] = defaultdict(float)
        """Seconds in which weights and their gradients cross the network, beside computing."""
        self.blocking: set[int] = set()
        """The columns with which repeated layers wait for the network."""
        self._moves_of: dict[Hashable, _Moves] = {}
        kinds: dict[Node, Hashable] = {node: self._kind(node) for node in graph.options}
        examples = {kind: node for node, kind in kinds.items()}
        for kind, count in Counter(kinds.values()).items():
            self._price(examples[kind], kind, count)
        for node, kind in kinds.items():
            (self._hold_parameter if node.parameter else self._hold_activation)(node, kind)

    def _kind(self, node: Node) -> Hashable:
        options, users = self._graph.options, self._lifetimes.users[node]
        return node.kind, options[node], *((options[user], position) for user, position in users)

    def _choices(self, node: Node) -> dict[int, Choice]:
        options = self._graph.options[node]
        return dict(zip(self.columns[options.variable], options.choices, strict=True))

    def _bytes(self, node: Node, split: Split) -> int:
        return most_elements(self._setting.grid, node.shape, split) * node.itemsize

    def _share(self, node: Node, choice: Choice) -> float:
        """Of the operator's work, that the busiest rank does."""
        grid = self._setting.grid
        terms = grid.ranks(dim for dim, cut in enumerate(choice.produced) if cut and cut.axis < 0)
        return (
            most_elements(grid, node.shape, choice.produced) / max(math.prod(node.shape), 1) / terms
        )

    def _price(self, node: Node, kind: Hashable, count: int) -> None:
        own, variable = self._choices(node), self._graph.options[node].variable
        for column, choice in own.items():
            self.compute[column] += count * self._compute_seconds(node, choice)
            summing = self._move_seconds(node, choice.produced, Need(choice.output, choice.output))
            self.moves[column] += count * sum(summing)
            if count > 1 and summing[1]:
                self.blocking.add(column)
        gives = {
            column: _Give(choice.output, bool(node.parameter) and value.regathers)
            for (column, choice), value in zip(own.items(), variable.values, strict=True)
        }
        needs = [
            {column: choice.needs[position] for column, choice in self._choices(user).items()}
            for user, position in self._lifetimes.users[node]
        ]
        self._moves_of[kind] = self.program.moves(gives, needs, self._is_sensible(node, len(needs)))
        for (give, need), column in self._moves_of[kind].items():
            near, far = self._move_seconds(node, give.split, need, give.regathers)
            self.moves[column] += count * (near if node.parameter else near + far)
            self.hideable[column] += count * far * bool(node.parameter)
            if count > 1 and far and not node.parameter:
                self.blocking.add(column)

    def _is_sensible(self, node: Node, users: int) -> Callable[[_Give, Need], bool]:
        """A parameter that one operator takes split is stored so. That shrinks the program."""

        def is_sensible(give: _Give, need: Need) -> bool:
            if give.regathers and give.split == need.split:
                return False
            pairs = zip(give.split, need.split, strict=True)
            return all(not cut or (stored and stored.axis == cut.axis) for stored, cut in pairs)

        is_planned = users == 1 and self._lifetimes.users[node][0][0].weight
        return (
            is_sensible
            if node.parameter and is_planned and len(node.shape) <= 2
            else lambda *_: True
        )

    def _compute_seconds(self, node: Node, choice: Choice) -> float:
        rates, states = self._setting.rates, self._setting.optimizer_states
        made = self._bytes(node, choice.produced)
        if node.parameter:
            return (
                made * (_UPDATE_PASSES + _STATE_PASSES * states) * node.has_gradient / rates.traffic
            )
        if node.is_view or not node.inputs:
            return 0
        passes, share = _PASSES if node.has_gradient else 1, self._share(node, choice)
        read = [
            self._bytes(x, need.split) for x, need in zip(node.inputs, choice.needs, strict=True)
        ]
        traffic = (made + sum(read) + share * sum(node.saved.others)) * passes
        if node.name == "embedding":  # it reads a few rows, but its gradient has them all
            traffic = 2 * made * passes + read[1] * node.has_gradient
        depth = node.signature.depth if node.signature else 0
        flops = 2 * math.prod(node.shape) * depth * share * passes
        return max(flops / rates.flops, traffic / rates.traffic)

    def _move_seconds(
        self, node: Node, split: Split, need: Need, regathers: bool = False
    ) -> tuple[float, float]:
        moves = [(split, need.split)] * (1 + regathers)
        moves += [(need.gradient, gradient_of(split))] * node.has_gradient
        prices = [self._setting.prices.seconds(node.shape, node.itemsize, *each) for each in moves]
        return sum(near for near, _ in prices), sum(far for _, far in prices)

    def _holder(
        self, node: Node, kind: Hashable
    ) -> tuple[
        Callable[[str, Span, Callable[[Choice], float]], None],
        Callable[[str, Span, Callable[[_Give, Need], float]], None],
    ]:
        """Functions that hold bytes for each of the node's choices, and for each of its moves."""

        def by_choice(name: str, span: Span, size: Callable[[Choice], float]) -> None:
            own = self._choices
            self.memory.hold((name, kind), span, lambda: {c: size(x) for c, x in own(node).items()})

        def by_move(name: str, span: Span, size: Callable[[_Give, Need], float]) -> None:
            moves = self._moves_of[kind]
            self.memory.hold((name, kind), span, lambda: {c: size(*m) for m, c in moves.items()})

        return by_choice, by_move

    def _moved_bytes(self, node: Node, give: _Give, need: Need) -> int:
        return self._bytes(node, need.split) * is_exchange(
            self._setting.grid, give.split, need.split
        )

    def _hold_activation(self, node: Node, kind: Hashable) -> None:
        times, (by_choice, by_move) = self._lifetimes, self._holder(node, kind)
        back, users, others = times.backward(node.time), times.users[node], node.saved.others
        if node.inputs and not node.is_view:
            by_choice("value", times.value(node), lambda c: self._bytes(node, c.output))
            terms = lambda c: self._bytes(node, c.produced) * (c.produced != c.output)  # noqa: E731
            by_choice("terms", (node.time, node.time), terms)
            if node.has_gradient:
                by_choice("gradient", times.gradient(node), lambda c: self._bytes(node, c.output))
        if others:
            by_choice("saved", (node.time, back), lambda c: self._saved(node, c, others))
            by_choice("scratch", (back, back), lambda c: self._scratch(node, c, others))
        if not users:
            return
        first, last = users[0][0].time, users[-1][0].time
        by_move("moved", (first, last), lambda *move: self._moved_bytes(node, *move))
        if (kept := max(times.last_read_by(*each) for each in users)) > last:
            # The copy is kept in the original's place.
            by_move(
                "kept",
                (last + 1, kept),
                lambda give, need: max(
                    self._moved_bytes(node, give, need) - self._bytes(node, give.split), 0
                ),
            )
        if node.has_gradient:
            by_move(
                "moved gradient",
                (times.backward(last), times.backward(first)),
                lambda give, need: self._bytes(node, need.split) * (need.gradient != give.split),
            )

    def _saved(self, node: Node, choice: Choice, sizes: Iterable[int]) -> float:
        return self._share(node, choice) * sum(sizes)

    def _scratch(self, node: Node, choice: Choice, sizes: Iterable[int]) -> float:
        """An operator made of several has a gradient between them. The split loss is one."""
        is_one = (
            node.signature
            and node.signature.form == "token_losses"
            and choice.produced != choice.output
        )
        return 0 if is_one else self._share(node, choice) * max(sizes)

    def _hold_parameter(self, node: Node, kind: Hashable) -> None:
        times, (by_choice, by_move) = self._lifetimes, self._holder(node, kind)
        states, users = self._setting.optimizer_states * node.has_gradient, times.users[node]
        by_choice("value", (0, times.end), lambda c: (1 + states) * self._bytes(node, c.output))
        if not users:
            return
        start, first, last = times.gather_starts[node], users[0][0].time, users[-1][0].time
        by_move("gathered", (start, last), lambda *move: self._moved_bytes(node, *move))
        if not self._setting.training:
            return
        again = times.backward(last + first - start)
        by_move(
            "kept",
            (last + 1, again - 1),
            lambda give, need: 0 if give.regathers else self._moved_bytes(node, give, need),
        )
        by_move("again", (again, times.backward(first)), lambda *m: self._moved_bytes(node, *m))
        if not node.has_gradient:
            return
        accumulates, made = self._setting.accumulates, times.backward(last)
        span = 0 if accumulates else made, times.end
        by_choice("gradient", span, lambda c: self._bytes(node, c.output))
        by_move(
            "unsummed",
            (made, times.backward(start)),
            lambda give, need: (
                self._bytes(node, need.split) * (accumulates or need.split != give.split)
            ),
        )
        if len(users) > 1:  # the gradient of each use, and their sum
            moment = times.backward(first)
            by_move("tied", (moment, moment), lambda _, need: 2 * self._bytes(node, need.split))
        update = times.updates[node], times.updates[node]
        by_choice("update", update, lambda c: min(states, 2) * self._bytes(node, c.output))
