"""How each operator can be split. A rule labels axes as `einsum` does.

Splitting a label shards every tensor that has it. An input that lacks it is needed whole, and an
output that lacks it is a sum of terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from plait.torch.autosharding.tracing import tensor_inputs, value_of

Labels = list[str | None]
"""One for each axis. None is an axis that must stay whole."""


class Signature(NamedTuple):
    inputs: list[Labels]
    output: Labels
    flops: float = 0
    is_view: bool = False
    takes_shape: bool = False
    """Whether it must be given the shape of its local output."""


Shapes = list[Sequence[int]]
Rule = Callable[[fx.Node, Shapes, Sequence[int]], Signature]

_RULES: dict[str, Rule] = {}


def name_of(node: fx.Node) -> str:
    return str(
        getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target)
    )


def signature_of(node: fx.Node) -> Signature | None:
    """None for an operator without a rule."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or not isinstance(value_of(node), Tensor):
        return None
    rule = _pointwise if torch.Tag.pointwise in target.tags else _RULES.get(name_of(node))
    shapes = [value_of(each).shape for each in tensor_inputs(node)]
    is_known = rule and shapes and target.namespace == "aten"
    return rule(node, shapes, value_of(node).shape) if rule and is_known else None


def argument(node: fx.Node, name: str, default: Any = None) -> Any:
    assert isinstance(node.target, torch._ops.OpOverload)
    for position, each in enumerate(node.target._schema.arguments):
        if each.name == name:
            given = node.args[position] if position < len(node.args) else node.kwargs.get(name)
            return (
                given
                if given is not None
                else default
                if each.default_value is None
                else each.default_value
            )
    return default


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _axes(count: int, whole: Sequence[int] = ()) -> Labels:
    kept = {axis % max(count, 1) for axis in whole}
    return [None if axis in kept else f"axis {axis}" for axis in range(count)]


def _whole(shape: Sequence[int]) -> Labels:
    return [None] * len(shape)


def _broadcast(shape: Sequence[int], labels: Labels, full: Sequence[int]) -> Labels:
    skipped = len(full) - len(shape)
    return [labels[skipped + i] if n == full[skipped + i] else None for i, n in enumerate(shape)]


@_rule("contiguous", "clone", "to", "_to_copy", "alias", "detach", "detach_", "dropout", "gelu")
@_rule("silu", "where", "masked_fill", "__and__", "__or__", "__invert__", "rsub", "lift_fresh_copy")
def _pointwise(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out))
    if not all(len(shape) <= len(out) for shape in shapes):
        return Signature(list(map(_whole, shapes)), _whole(out))
    return Signature([_broadcast(shape, labels, out) for shape in shapes], labels)


@_rule("linear")
def _linear(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    batch = _axes(len(shapes[0]) - 1)
    columns: Labels = ["column"] * (len(shapes[1]) - 1)
    inputs = [
        [*batch, "row"],
        [*columns, "row"],
        *(_broadcast(s, [*batch, *columns], out) for s in shapes[2:]),
    ]
    return Signature(inputs, [*batch, *columns], 2 * math.prod(out) * shapes[0][-1])


@_rule("addmm")
def _addmm(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    product = _matmul(node, shapes[1:], out)
    return product._replace(inputs=[_broadcast(shapes[0], product.output, out), *product.inputs])


@_rule("matmul", "mm", "bmm")
def _matmul(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    flops = 2 * math.prod(out) * shapes[0][-1]
    if min(map(len, shapes)) < 2:
        return Signature(list(map(_whole, shapes)), _whole(out), flops)
    *batch, rows = _axes(len(out) - 1)
    first, second = (_broadcast(shape[:-2], batch, out[:-2]) for shape in shapes)
    return Signature(
        [[*first, rows, "row"], [*second, "row", "column"]], [*batch, rows, "column"], flops
    )


@_rule("embedding")
def _embedding(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    counts_indices = argument(node, "scale_grad_by_freq")
    batch: Labels = [None] * len(shapes[1]) if counts_indices else _axes(len(shapes[1]))
    return Signature([[None, "column"], batch], [*batch, "column"])


@_rule("conv1d", "conv2d", "conv3d")
def _convolution(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out), range(len(shapes[0]) == len(shapes[1]), len(out)))
    return Signature(
        [labels, *map(_whole, shapes[1:])], labels, 2 * math.prod(out) * math.prod(shapes[1][1:])
    )


@_rule("scaled_dot_product_attention")
def _attention(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out), (-2, -1))
    # Keys may have fewer heads than queries; their split still has to be even.
    inputs = [
        [label if n > 1 else None for label, n in zip(labels[-len(s) :], s, strict=True)]
        for s in shapes
    ]
    return Signature(inputs, labels, 4 * math.prod(out) * shapes[1][-2])


@_rule("layer_norm", "rms_norm")
def _norm(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out), range(-len(argument(node, "normalized_shape")), 0))
    return Signature([labels, *map(_whole, shapes[1:])], labels)


@_rule("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cat", "slice", "narrow")
def _along(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out), [argument(node, "dim", 0)])
    inputs = [labels if len(shape) == len(out) else _whole(shape) for shape in shapes]
    return Signature(inputs, labels, is_view=name_of(node) in ("slice", "narrow"))


@_rule("select", "sum", "mean", "amax")
def _dropping(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    dims, count = argument(node, "dim", []), len(shapes[0])
    labels = _axes(count, [dims] if isinstance(dims, int) else dims or range(count))
    kept: Labels = labels if len(out) == count else [label for label in labels if label]
    return Signature([labels], kept, is_view=name_of(node) == "select")


@_rule("transpose", "permute", "t")
def _permuting(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    labels = _axes(len(out))
    order = list(argument(node, "dims", range(len(out))))
    if name_of(node) != "permute" and len(out) > 1:
        first, second = argument(node, "dim0", 0), argument(node, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Signature([labels], [labels[axis] for axis in order], is_view=True)


@_rule("expand")
def _expand(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    return _pointwise(node, shapes, out)._replace(is_view=True, takes_shape=True)


@_rule("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(node: fx.Node, shapes: Shapes, out: Sequence[int]) -> Signature:
    """Two axes split alike if as many elements lie outside each."""

    def labels(shape: Sequence[int]) -> Labels:
        return [
            f"outer {math.prod(shape[:axis])}" if n > 1 else None for axis, n in enumerate(shape)
        ]

    before, after = labels(shapes[0]), labels(out)
    if value_of(node).dtype != value_of(tensor_inputs(node)[0]).dtype:
        return Signature([[None] * len(before)], [None] * len(after), is_view=True)
    inputs = [[label if label in after else None for label in before]]
    return Signature(inputs, [each if each in before else None for each in after], 0, True, True)
