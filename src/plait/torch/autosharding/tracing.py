"""A module's forward pass as a graph of operators that change nothing in place."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from plait.errors import UsageError

aten = torch.ops.aten

_CUTS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int)


def arguments_of(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (
        example_inputs,
    ), {}


def value_of(node: fx.Node) -> Any:
    """A fake tensor, if the node gives a tensor."""
    return node.meta.get("val")


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """In the order of its arguments, with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return [each for each in found if isinstance(value_of(each), Tensor)]


class Trace:
    def __init__(self, module: nn.Module, example_inputs: Any) -> None:
        args, kwargs = arguments_of(example_inputs)
        try:
            program = torch.export.export(module, args, kwargs, strict=False)
        except Exception as error:
            raise UsageError(f"torch.export cannot trace the module: {error}") from error
        if any(_mutates(node) for node in program.graph.nodes):
            program = program.run_decompositions({})
        self.program, self.keywords, self.training = program, list(kwargs), module.training
        self.graph: fx.Graph = program.graph
        signature = program.graph_signature
        self.inputs = [s.arg.name for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self.state = {
            s.arg.name: (s.kind, s.target or "") for s in signature.input_specs if s.target
        }
        """The kind and the path of each placeholder for a parameter, a buffer or a constant."""
        self.mutated: list[str | None] = []
        """For each of the graph's results, the buffer that it replaces, unless it is an output."""
        for spec in signature.output_specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION):
                raise UsageError(
                    f"the module changes {spec.target} in place, which cannot be sharded"
                )
            self.mutated.append(spec.target if spec.kind == OutputKind.BUFFER_MUTATION else None)
        self._untie(module)
        self._simplify()

    def _untie(self, module: nn.Module) -> None:
        """A parameter with several names becomes one node."""
        first: dict[int, fx.Node] = {}
        for node in self.graph.find_nodes(op="placeholder"):
            kind, path = self.state.get(node.name, (None, ""))
            if kind == InputKind.PARAMETER:
                kept = first.setdefault(id(module.get_parameter(path)), node)
                if kept is not node:
                    node.replace_all_uses_with(kept)
                    self.graph.erase_node(node)
                    del self.state[node.name]

    def _simplify(self) -> None:
        for node in list(self.graph.nodes):
            if node.target == aten._assert_tensor_metadata.default:
                self.graph.erase_node(node)
            elif node.target is operator.getitem and node.args[0].target in _CUTS:
                self._cut_directly(node, *node.args)

    def _cut_directly(self, node: fx.Node, cut: fx.Node, index: int) -> None:
        """One part of a split is a slice, which has a rule."""
        position = 1 if cut.target == aten.unbind.int else 2
        dim: Any = cut.args[position] if len(cut.args) > position else cut.kwargs.get("dim", 0)
        if cut.target == aten.unbind.int:
            node.target, node.args = aten.select.int, (cut.args[0], dim, index)
        else:
            lengths = [part.shape[dim] for part in value_of(cut)]
            start = sum(lengths[:index])
            node.target, node.args = (
                aten.slice.Tensor,
                (cut.args[0], dim, start, start + lengths[index]),
            )
        if not cut.users:
            self.graph.erase_node(cut)

    def fingerprint(self) -> str:
        nodes = [
            (
                n.name,
                [each.name for each in n.all_input_nodes],
                tuple(getattr(value_of(n), "shape", ())),
            )
            for n in self.graph.nodes
        ]
        return hashlib.blake2b(repr(nodes).encode(), digest_size=8).hexdigest()


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
