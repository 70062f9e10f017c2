"""The solver's choices in a user's words: a strategy for each layer that has a weight."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from plait.errors import UsageError
from plait.torch.autosharding.choices import REPLICATED, Choice
from plait.torch.autosharding.options import Graph, Variable
from plait.torch.autosharding.signatures import COLUMN, ROW
from plait.torch.autosharding.splits import Grid
from plait.torch.autosharding.tracing import Node, Trace


class Layer(NamedTuple):
    """A module's largest parameter, the node that first uses it, and as which of its inputs."""

    weight: Node
    user: Node
    position: int

    def strategy(self, use: Choice, storage: Choice) -> list[str]:
        """For each dimension of the mesh."""
        cuts = zip(use.labels, use.needs[self.position].split, storage.output, strict=True)
        return [_strategy(label, bool(needed), bool(stored)) for label, needed, stored in cuts]


def _strategy(label: str | None, is_needed_split: bool, is_stored_split: bool) -> str:
    if is_needed_split:
        return label if label in (COLUMN, ROW) else "split"
    return "gather-on-use" if is_stored_split else "data-parallel" if label else REPLICATED


def layers_of(trace: Trace) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for node in trace.nodes:
        for position, each in enumerate(node.inputs):
            if each.parameter:
                owner = _owner(each.parameter)
                if owner not in layers or _size(each) > _size(layers[owner].weight):
                    layers[owner] = Layer(each, node, position)
    return layers


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def _size(node: Node) -> tuple[int, int]:
    return len(node.shape), math.prod(node.shape)


class Pins:
    """Strategies that the user asks for, by a layer's name or by a pattern."""

    def __init__(self, given: Mapping[str, str], layers: Mapping[str, Layer], grid: Grid) -> None:
        self._layers, self._grid = layers, grid
        self._wanted: dict[str, tuple[str, ...]] = {}
        for pattern, text in given.items():
            if not (names := [pattern] if pattern in layers else fnmatch.filter(layers, pattern)):
                raise UsageError(
                    f"there is no layer {pattern!r} to pin; choose from {', '.join(layers)}"
                )
            strategy = tuple(each.strip() for each in text.split(","))
            if len(strategy) != len(grid.sizes):
                raise UsageError(
                    f"the pin {text!r} needs a strategy for each of the mesh's "
                    f"{len(grid.sizes)} dimensions, with commas between"
                )
            self._wanted |= dict.fromkeys(names, strategy)

    def of_parameters(self, trace: Trace) -> dict[str, tuple[str, ...] | None]:
        return {name: self._wanted.get(_owner(name)) for name in trace.parameters}

    def excluded(self, graph: Graph, dims: Sequence[int]) -> Iterator[tuple[Variable, int]]:
        """The values that would break a pin along `dims`."""
        dims = [dim for dim in dims if self._grid.sizes[dim] > 1]
        for name, wanted in self._wanted.items():
            layer = self._layers[name]
            uses, storages = graph.options[layer.user], graph.options[layer.weight]
            every = {
                (i, j): layer.strategy(use, storage)
                for i, use in enumerate(uses.choices)
                for j, storage in enumerate(storages.choices)
            }
            fitting = [ij for ij, each in every.items() if all(each[d] == wanted[d] for d in dims)]
            if not fitting:
                valid = ", ".join(dict.fromkeys(each[d] for each in every.values() for d in dims))
                raise UsageError(
                    f"layer {name!r} cannot be {','.join(wanted)!r}; choose from {valid}"
                )
            for options, kept in zip((uses, storages), zip(*fitting, strict=True), strict=True):
                yield from (
                    (options.variable, i) for i in range(len(options.choices)) if i not in kept
                )
