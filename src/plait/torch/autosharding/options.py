"""The ways in which each node of a trace can run, and the variable that picks among them.

A parameter's storage is a variable, and so is each product with a parameter. Every other node
follows an input, and shares its variable. Repeated layers share all of theirs.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from plait.torch.autosharding import choices
from plait.torch.autosharding.choices import BATCH, REPLICATED, SCATTERED, Choice
from plait.torch.autosharding.lifetimes import Lifetimes
from plait.torch.autosharding.signatures import COLUMN, ROW
from plait.torch.autosharding.splits import Grid, Need, Split
from plait.torch.autosharding.tracing import Node, Trace

# Two layers may gain by taking turns, as a column and a row do.
_LEAST_REPEATS = 3


class Storage(NamedTuple):
    axes: tuple[int | None, ...]
    regathers: bool = False


@dataclasses.dataclass(eq=False)
class Variable:
    values: list[Any]
    """Each a `Storage`, or each a `Strategy`."""


@dataclasses.dataclass(eq=False)
class Options:
    """A node's choice for each value of a variable. Equal nodes have the same object."""

    variable: Variable
    choices: tuple[Choice, ...]


class Scope(NamedTuple):
    """What one search may vary."""

    dims: Sequence[int]
    settled: Mapping[Hashable, Any]
    """The values found so far, which hold for the other dimensions."""
    may_regather: bool
    apart: Mapping[str, Hashable]
    """Parameters share a variable only if they are equal here."""


class Graph:
    def __init__(self, trace: Trace, lifetimes: Lifetimes, grid: Grid, scope: Scope) -> None:
        self._grid, self._scope, self._batch, self._users = (
            grid,
            scope,
            trace.batch,
            lifetimes.users,
        )
        self._roles = _roles(trace.parameters, scope.apart)
        self._fixed = Variable([None])
        self._known: dict[Hashable, Options] = {}
        self.variables: dict[Hashable, Variable] = {}
        self.options: dict[Node, Options] = {}
        for node in trace.nodes:
            self.options[node] = self._options(node)

    def _options(self, node: Node) -> Options:
        grid, signature = self._grid, node.signature
        shapes = [each.shape for each in node.inputs]
        if node.parameter:
            key: Hashable = self._roles[node.parameter], node.kind, len(self._users[node]) == 1
            stored = self._variable(key, lambda: self._storages(node, key))
            return self._each(
                key, stored, lambda value: _given(grid.sharded(node.shape, value.axes))
            )
        if signature is None:
            split = node.split or grid.whole
            fixed = _given(split)._replace(needs=(Need(split, split),) * len(node.inputs))
            return self._each((split, len(shapes)), self._fixed, lambda _: fixed)
        if node.weight:
            key = self._roles[node.weight[0]], node.name
            return self._each(
                (key, node.kind),
                self._variable(key, lambda: self._strategies(node, key)),
                lambda value: choices.planned(grid, signature, shapes, value, self._batch),
            )
        leader = node.leader or 0
        led = self.options[node.inputs[leader]]
        if (key := (node.kind, leader, led)) not in self._known:
            splits = dict.fromkeys(each.output for each in led.choices)
            found = {s: choices.following(grid, signature, shapes, leader, s) for s in splits}
            self._known[key] = self._intern(led.variable, [found[c.output] for c in led.choices])
        return self._known[key]

    def _variable(self, key: Hashable, values: Callable[[], list[Any]]) -> Variable:
        if key not in self.variables:
            self.variables[key] = Variable(values())
        return self.variables[key]

    def _each(self, key: Hashable, variable: Variable, choice: Callable[[Any], Choice]) -> Options:
        if key not in self._known:
            self._known[key] = self._intern(variable, map(choice, variable.values))
        return self._known[key]

    def _intern(self, variable: Variable, found: Iterable[Choice]) -> Options:
        options = Options(variable, tuple(found))
        return self._known.setdefault((variable, options.choices), options)

    def _product(self, offered: Sequence[Any], settled: Sequence[Any]) -> list[tuple[Any, ...]]:
        free = [dim for dim in self._scope.dims if self._grid.sizes[dim] > 1]
        each_dim = (offered if dim in free else [value] for dim, value in enumerate(settled))
        return list(itertools.product(*each_dim))

    def _storages(self, node: Node, key: Hashable) -> list[Storage]:
        settled = self._scope.settled.get(key, Storage(self._grid.whole))  # type: ignore[arg-type]
        axes = [axis for axis, length in enumerate(node.shape) if length > 1][:2]
        storages = [Storage(each) for each in self._product([None, *axes], settled.axes)]
        users = self._users[node]
        if self._scope.may_regather and len(users) == 1:
            [(user, position)] = users
            if user.weight == (node.parameter, position) and position in user.saved.inputs:
                sharded = (each for each in storages if {*each.axes} != {None})
                return [*storages, *(each._replace(regathers=True) for each in sharded)]
        return storages

    def _strategies(self, node: Node, key: Hashable) -> list[tuple[str, ...]]:
        assert node.signature
        lengths = choices.lengths_of(node.signature, [each.shape for each in node.inputs])
        # The sequence is worth splitting only where the batch does not suffice.
        has_spare_ranks = self._batch % self._grid.ranks(range(len(self._grid.sizes)))
        labels = [BATCH, *["axis 1"] * bool(has_spare_ranks), COLUMN, ROW]
        offered = [REPLICATED, *(label for label in labels if label in lengths)]
        offered += [SCATTERED] * (ROW in lengths and min(lengths.get(BATCH, [1])) > 1)
        return self._product(
            offered, self._scope.settled.get(key, [REPLICATED] * len(self._grid.sizes))
        )


def _given(split: Split) -> Choice:
    return Choice((None,) * len(split), (), split, split)


def _roles(parameters: Mapping[str, Node], apart: Mapping[str, Hashable]) -> dict[str, Hashable]:
    """Equal for namesakes in repeated blocks, such as layers.3.up.weight and layers.4.up.weight."""
    roles = {
        name: (re.sub(r"(?<![^.])\d+(?=\.[^.]+\.)", "*", name), node.shape, apart.get(name))
        for name, node in parameters.items()
    }
    repeats = Counter(roles.values())
    return {name: role if repeats[role] >= _LEAST_REPEATS else name for name, role in roles.items()}
