"""The solver's choices in a user's words: a strategy for each layer that has a weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch.export.graph_signature import InputKind

from plait.errors import UsageError
from plait.sharding.graph import Operator, Option
from plait.torch.autosharding.options import REPLICATED, Graph
from plait.torch.autosharding.tracing import Trace

STRATEGIES = ("data-parallel", "column", "row", "gather-on-use", REPLICATED)


class Layer(NamedTuple):
    """The operator that first uses a module's largest parameter, that parameter, and its place."""

    operator: str
    weight: str
    position: int


def layers_of(trace: Trace, graph: Graph) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for each in graph.operators.values():
        for position, name in enumerate(each.inputs):
            kind, path = trace.state.get(name, (None, ""))
            if kind != InputKind.PARAMETER:
                continue
            owner = path.rpartition(".")[0] or path
            if owner not in layers or _size(graph, name) > _size(graph, layers[owner].weight):
                layers[owner] = Layer(each.name, name, position)
    return layers


def _size(graph: Graph, name: str) -> tuple[int, int]:
    return len(graph.operators[name].shape), graph.operators[name].options[0].memory


def _strategy(layer: Layer, use: Option, storage: Option) -> str:
    needed = use.needs[layer.position].layout
    if str(needed) != "R":
        return use.name if use.name in STRATEGIES else "split"
    if storage.output != needed:
        return "gather-on-use"
    return REPLICATED if use.name == REPLICATED else "data-parallel"


def strategies_of(layers: Mapping[str, Layer], choices: Mapping[str, Option]) -> dict[str, str]:
    return {
        name: _strategy(layer, choices[layer.operator], choices[layer.weight])
        for name, layer in layers.items()
    }


def pinned(graph: Graph, layers: Mapping[str, Layer], pins: Mapping[str, str]) -> list[Operator]:
    operators = dict(graph.operators)
    for name, strategy in pins.items():
        if name not in layers:
            raise UsageError(f"there is no layer {name!r} to pin; choose from {', '.join(layers)}")
        layer = layers[name]
        user, weight = operators[layer.operator], operators[layer.weight]
        every = [(use, storage) for use in user.options for storage in weight.options]
        if not (fitting := [pair for pair in every if _strategy(layer, *pair) == strategy]):
            valid = ", ".join(dict.fromkeys(_strategy(layer, *pair) for pair in every))
            raise UsageError(f"layer {name!r} cannot be {strategy!r}; choose from {valid}")
        uses, storages = (tuple(dict.fromkeys(side)) for side in zip(*fitting, strict=True))
        operators[user.name] = user._replace(options=uses)
        operators[weight.name] = weight._replace(options=storages)
    return list(operators.values())
