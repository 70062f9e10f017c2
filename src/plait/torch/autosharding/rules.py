"""The rule of each operator, which gives the `Signature` of a call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.sharding.layout import Shape
from plait.torch.autosharding.calls import Call, name_of
from plait.torch.autosharding.rewrites import token_losses
from plait.torch.autosharding.signatures import COLUMN, ROW, Labels, Signature

Shapes = list[Shape]
Rule = Callable[[Call, Shapes], Signature | None]

_RULES: dict[str, Rule] = {}

PLANNED = ("linear", "addmm", "matmul", "mm", "bmm", "embedding", "conv1d", "conv2d", "conv3d")
"""A plan says how these are split where they use a parameter. All else follows an input."""


def signature_of(call: Call, tensors: list[Tensor]) -> Signature | None:
    """None for an operator without a rule."""
    if not call.args or "out" in call.kwargs:
        return None
    name = call.name
    rule = _RULES.get(name) or (_pointwise if _is_pointwise(name) else None)
    try:
        return rule(call, [tuple(each.shape) for each in tensors]) if rule else None
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None  # the call is wrong, which torch says best of the whole tensors


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name.rstrip("_"), None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name in ("max", "min", "equal"):
        return False
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _axes(count: int, whole: Sequence[int] = ()) -> Labels:
    kept = {range(max(count, 1))[axis] for axis in whole}
    return tuple(None if axis in kept else f"axis {axis}" for axis in range(count))


def _whole(shape: Shape) -> Labels:
    return (None,) * len(shape)


def _broadcast(shape: Shape, labels: Labels) -> Labels:
    own = labels[len(labels) - len(shape) :]
    return tuple(label if n != 1 else None for label, n in zip(own, shape, strict=True))


def _only_first(labels: Labels, shapes: Shapes) -> tuple[Labels, ...]:
    return labels, *map(_whole, shapes[1:])


_CASTS = "to float double half bfloat16 long int bool cpu contiguous clone zeros_like ones_like"
_ACTIVATIONS = "gelu silu relu relu_ leaky_relu elu mish softplus hardtanh hardswish relu6"
_OPERATORS = "and or xor invert rsub rdiv rtruediv pow rpow floordiv mod eq ne iand ior ipow"


@_rule(*_CASTS.split(), *_ACTIVATIONS.split(), *(f"__{name}__" for name in _OPERATORS.split()))
@_rule("masked_fill", "masked_fill_", "full_like", "empty_like", "copy_", "fill_", "zero_", "where")
def _pointwise(call: Call, shapes: Shapes) -> Signature | None:
    if call.name == "where" and len(call.args) + len(call.kwargs) < 3:
        return None
    labels = _axes(len(torch.broadcast_shapes(*shapes)))
    form = "contiguous" if call.name == "contiguous" else ""
    return Signature(tuple(_broadcast(shape, labels) for shape in shapes), labels, form=form)


@_rule("detach")
def _detach(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]))
    return Signature((labels,), labels, is_view=True)


@_rule("dropout", "rand_like", "randn_like")
def _random(call: Call, shapes: Shapes) -> Signature:
    is_training = call.argument(2, "training", call.kwargs.get("train", True))
    labels = _axes(len(shapes[0]))
    return Signature((labels,), labels, draws=bool(is_training and call.argument(1, "p", 1)))


@_rule("linear")
def _linear(call: Call, shapes: Shapes) -> Signature | None:
    if len(call.args) < 2 or len(shapes[1]) != 2:
        return None
    batch = _axes(len(shapes[0]) - 1)
    bias = (_broadcast(shape, (*batch, COLUMN)) for shape in shapes[2:])
    inputs = (*batch, ROW), (COLUMN, ROW), *bias
    return Signature(inputs, (*batch, COLUMN), shapes[0][-1], form="with_bias")


@_rule("addmm")
def _addmm(call: Call, shapes: Shapes) -> Signature | None:
    if len(call.args) != 3 or (product := _matmul(call, shapes[1:])) is None:
        return None
    inputs = _broadcast(shapes[0], product.output), *product.inputs
    return product._replace(inputs=inputs, form="with_bias")


@_rule("matmul", "mm", "bmm")
def _matmul(call: Call, shapes: Shapes) -> Signature | None:
    if min(map(len, shapes)) < 2:
        return None
    labels = _axes(max(map(len, shapes)) - 1)
    first, second = (_broadcast(shape[:-2], labels[:-1]) for shape in shapes)
    inputs = (*first, labels[-1], ROW), (*second, ROW, COLUMN)
    return Signature(inputs, (*labels, COLUMN), shapes[0][-1])


@_rule("embedding")
def _embedding(call: Call, shapes: Shapes) -> Signature | None:
    options = call.kwargs
    if call.function is not torch.nn.functional.embedding or options["max_norm"] is not None:
        return None
    if options["scale_grad_by_freq"] or options["sparse"]:
        return None
    batch = _axes(len(shapes[0]))
    return Signature((batch, (ROW, COLUMN)), (*batch, COLUMN), form="embedding")


@_rule(name_of(token_losses))
def _token_losses(call: Call, shapes: Shapes) -> Signature:
    batch = _axes(len(shapes[1]))
    # The form itself combines the classes' terms, so no move has to.
    return Signature(((batch[0], "classes", *batch[1:]), batch), batch, form="token_losses")


@_rule("conv1d", "conv2d", "conv3d")
def _convolution(call: Call, shapes: Shapes) -> Signature | None:
    if len(call.args) < 2 or len(shapes[0]) != len(shapes[1]):
        return None
    labels = _axes(len(shapes[0]), range(1, len(shapes[0])))
    return Signature(_only_first(labels, shapes), labels, math.prod(shapes[1][1:]))


@_rule("scaled_dot_product_attention")
def _attention(call: Call, shapes: Shapes) -> Signature | None:
    if len(call.args) < 3:
        return None
    labels = _axes(max(map(len, shapes)), (-2, -1))
    # Keys may have fewer heads than queries. A split keeps each group of heads together.
    inputs = tuple(_broadcast(shape, labels) for shape in shapes)
    draws = bool(call.argument(4, "dropout_p"))
    return Signature(inputs, labels, 2 * shapes[1][-2], draws=draws)


@_rule("layer_norm", "rms_norm")
def _norm(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]), range(-len(call.argument(1, "normalized_shape")), 0))
    return Signature(_only_first(labels, shapes), labels)


@_rule("group_norm", "batch_norm", "interpolate", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
def _by_sample(call: Call, shapes: Shapes) -> Signature | None:
    if call.name == "batch_norm" and call.kwargs.get("training", True):
        return None
    labels = _axes(len(shapes[0]), range(1, len(shapes[0])))
    return Signature(_only_first(labels, shapes), labels)


@_rule("pad")
def _pad(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]), range(-len(call.argument(1, "pad")) // 2, 0))
    return Signature((labels,), labels)


@_rule("softmax", "log_softmax", "cumsum", "cat", "concat", "narrow", "split", "chunk")
def _along(call: Call, shapes: Shapes) -> Signature | None:
    is_cut = call.name in ("split", "chunk")
    is_view = is_cut or call.name == "narrow"
    dim = call.argument(1 + is_cut, "dim", call.kwargs.get("axis", 0))
    if is_view and len(shapes) > 1:
        return None
    labels = _axes(max(map(len, shapes)), [dim])
    inputs = tuple(labels if len(shape) == len(labels) else _whole(shape) for shape in shapes)
    return Signature(inputs, labels, is_view=is_view)


@_rule("stack")
def _stack(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]))
    dim = range(len(labels) + 1)[call.argument(1, "dim", call.kwargs.get("axis", 0))]
    return Signature((labels,) * len(shapes), (*labels[:dim], None, *labels[dim:]))


@_rule("select", "unbind")
def _select(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]), [call.argument(1, "dim", 0)])
    return Signature(_only_first(labels, shapes), tuple(filter(None, labels)), is_view=True)


@_rule("sum", "mean", "amax", "amin", "logsumexp")
def _reduction(call: Call, shapes: Shapes) -> Signature:
    dims, count = call.argument(1, "dim", call.kwargs.get("axis")), len(shapes[0])
    kept = _axes(count, [dims] if isinstance(dims, int) else dims or range(count))
    keeps_dims = call.argument(2, "keepdim", call.kwargs.get("keepdims"))
    output = kept if keeps_dims else tuple(filter(None, kept))
    if call.name in ("sum", "mean"):
        return Signature((_axes(count),), output, form="mean" if call.name == "mean" else "")
    return Signature((kept,), output)


@_rule("__getitem__")
def _index(call: Call, shapes: Shapes) -> Signature | None:
    given = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    kinds = [Tensor if isinstance(each, Tensor) else type(each) for each in given]
    if {*kinds} - {slice, int, type(None), type(...), Tensor}:
        return None
    if Tensor in kinds:
        index = given[kinds.index(Tensor)]
        if kinds.count(Tensor) + kinds.count(int) > 1 or index.dtype not in (torch.int, torch.long):
            return None
    rest = len(shapes[0]) - sum(kind in (slice, int, Tensor) for kind in kinds)
    at = kinds.index(type(...)) if type(...) in kinds else len(given)
    inputs: list[str | None] = []
    output: list[str | None] = []
    for each in (*given[:at], *[slice(None)] * rest, *given[at + 1 :]):
        if each is None:
            output.append(None)
            continue
        label = f"axis {len(inputs)}" if _takes_all(each, shapes[0][len(inputs)]) else None
        inputs.append(label)
        output += [label] * (each.ndim if isinstance(each, Tensor) else isinstance(each, slice))
    is_view = Tensor not in kinds or not shapes[1]
    return Signature(_only_first(tuple(inputs), shapes), tuple(output), is_view=is_view)


def _takes_all(index: Any, length: int) -> bool:
    """Of an axis of this length, and of any shorter one."""
    if not isinstance(index, slice) or any(
        isinstance(n, Tensor) for n in (index.start, index.stop)
    ):
        return False
    return index.indices(length) == (0, length, 1)


@_rule("transpose", "permute", "t")
def _permuting(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(shapes[0]))
    order = list(range(len(labels)))
    if call.name == "permute":
        given = call.argument(1, "dims")
        order = list(call.args[1:] if isinstance(given, int) else given)
    elif len(order) > 1:
        first, second = call.argument(1, "dim0", 0), call.argument(2, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Signature((labels,), tuple(labels[axis] for axis in order), is_view=True)


def _shape_after(call: Call, shapes: Shapes) -> Shape:
    return tuple(call.with_tensors([torch.empty(*shapes, device="meta")]).run().shape)


@_rule("expand")
def _expand(call: Call, shapes: Shapes) -> Signature:
    labels = _axes(len(out := _shape_after(call, shapes)))
    return Signature((_broadcast(shapes[0], labels),), labels, 0, True, out, "expand")


@_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(call: Call, shapes: Shapes) -> Signature | None:
    """Two axes split alike if as many elements lie outside each."""
    if isinstance(call.argument(1, "dtype"), torch.dtype) or 0 in shapes[0]:
        return None

    def labels(shape: Shape) -> list[str | None]:
        return [f"outer {math.prod(shape[:i])}" if n > 1 else None for i, n in enumerate(shape)]

    before, after = labels(shapes[0]), labels(out := _shape_after(call, shapes))
    inputs = tuple(label if label in after else None for label in before)
    output = tuple(label if label in before else None for label in after)
    return Signature((inputs,), output, 0, True, out, "reshape")
