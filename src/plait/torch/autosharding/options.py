"""A trace as the solver's graph."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from plait.errors import UsageError
from plait.sharding import Layout
from plait.sharding.graph import Need, Operator, Option
from plait.torch.autosharding.rules import Labels, Signature, name_of, signature_of
from plait.torch.autosharding.tracing import Trace, tensor_inputs, value_of

REPLICATED = "replicated"

# In training: the two products of backward, and a parameter's gradient and update.
_PASSES = 3


def output_name(position: int) -> str:
    return f"output {position}"


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), Tensor)


class Graph:
    """`inputs` and `outputs` are the placement in which the caller has those."""

    def __init__(
        self, trace: Trace, module: nn.Module, size: int, training: bool, inputs: str, outputs: str
    ) -> None:
        self._trace, self._size, self._training = trace, size, training
        self._layouts: dict[str, Layout] = {}
        self.operators: dict[str, Operator] = {}
        self.signatures: dict[str, Signature] = {}
        self.unknown: list[fx.Node] = []
        """Those that have no rule, and so run whole on every rank."""
        self._has_gradient: set[fx.Node] = set()
        for node in trace.graph.nodes:
            if node.op == "output":
                self._add_outputs(node.args[0], outputs)
            elif node.op == "placeholder" and is_tensor(node):
                self._add_placeholder(node, module, inputs)
            elif node.op == "call_function":
                self._add_call(node)

    def _layout(self, placement: str) -> Layout:
        if placement not in self._layouts:
            self._layouts[placement] = Layout(self._size, placement)
        return self._layouts[placement]

    def _add(self, name: str, node: fx.Node, options: list[Option], inputs: list[fx.Node]) -> None:
        value = value_of(node)
        shape, dtype = (tuple(value.shape), value.dtype) if is_tensor(node) else ((), "uint8")
        has_gradient = node in self._has_gradient and is_tensor(node) and value.is_floating_point()
        names = tuple(each.name for each in inputs)
        self.operators[name] = Operator(
            name, shape, str(dtype), tuple(options), names, has_gradient
        )

    def _at_the_edge(self, node: fx.Node, placement: str) -> Layout:
        """Only a tensor with a batch can be split along it."""
        shape = value_of(node).shape
        return self._layout(placement if shape and shape[0] >= self._size else "R")

    def _add_placeholder(self, node: fx.Node, module: nn.Module, inputs: str) -> None:
        kind, path = self._trace.state.get(node.name, (InputKind.USER_INPUT, ""))
        value = value_of(node)
        if kind != InputKind.PARAMETER:
            is_input = kind == InputKind.USER_INPUT
            if is_input and self._training and value.requires_grad:
                self._has_gradient.add(node)
            layout = self._at_the_edge(node, inputs if is_input else "R")
            self._add(node.name, node, [Option(str(layout), layout)], [])
            return
        if is_trained := self._training and module.get_parameter(path).requires_grad:
            self._has_gradient.add(node)
        options = []
        for layout in map(self._layout, ["R", *(f"S{axis}" for axis in range(min(value.ndim, 2)))]):
            held = math.prod(layout.box(value.shape, 0)[1]) * value.itemsize
            options.append(Option(str(layout), layout, (), 0, held * _PASSES * is_trained, held))
        self._add(node.name, node, options, [])

    def _add_outputs(self, results: list[fx.Node], placement: str) -> None:
        for position, (node, buffer) in enumerate(zip(results, self._trace.mutated, strict=True)):
            if is_tensor(node):
                layout = self._at_the_edge(node, "R" if buffer else placement)
                option = Option(str(layout), layout, (Need(layout),))
                self._add(output_name(position), node, [option], [node])

    def _add_call(self, node: fx.Node) -> None:
        inputs = tensor_inputs(node)
        if name_of(node).startswith("as_strided"):
            raise UsageError(f"{node.name} depends on strides, which resharding does not keep")
        if name_of(node) != "detach" and self._has_gradient.intersection(node.all_input_nodes):
            self._has_gradient.add(node)
        signature = signature_of(node)
        if signature is None:
            self.unknown += [node] * bool(inputs)
            signature = Signature([[] for _ in inputs], [])
        self.signatures[node.name] = signature
        self._add(node.name, node, list(self._options(node, inputs, signature)), inputs)

    def _options(
        self, node: fx.Node, inputs: list[fx.Node], signature: Signature
    ) -> Iterator[Option]:
        tensors = [
            *zip(inputs, signature.inputs, strict=True),
            *[(node, signature.output)] * is_tensor(node),
        ]
        passes = _PASSES if node in self._has_gradient else 1
        labels = dict.fromkeys(label for _, own in tensors for label in own if label)
        for label in [None, *labels] if self._size > 1 else [None]:
            sizes = [
                value_of(each).shape[own.index(label)]
                for each, own in tensors
                if label and label in own
            ]
            if any(size % self._size or not size for size in sizes):
                continue
            traffic = sum(
                value_of(each).nbytes / (self._size if label and label in own else 1)
                for each, own in tensors
            )
            needs = tuple(
                self._need(each, own, label)
                for each, own in zip(inputs, signature.inputs, strict=True)
            )
            yield Option(
                label or REPLICATED,
                self._split(signature.output, label, "P" if label else "R"),
                needs,
                signature.flops * passes / (self._size if label else 1),
                0 if signature.is_view else traffic * passes,
            )

    def _split(self, labels: Labels, label: str | None, otherwise: str) -> Layout:
        return self._layout(f"S{labels.index(label)}" if label and label in labels else otherwise)

    def _need(self, node: fx.Node, labels: Labels, label: str | None) -> Need:
        """Where the work is split and an input is not, each rank finds a term of its gradient."""
        has_terms = label and label not in labels and node in self._has_gradient
        return Need(self._split(labels, label, "R"), self._layout("P") if has_terms else None)
