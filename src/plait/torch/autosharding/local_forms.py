"""Operators whose call on a rank's parts is not the call on the whole tensors.

Each form has the name that its rule gives. It returns the rank's part of the output, or its term.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from plait.runtime.group import Group
from plait.sharding.layout import Shape
from plait.torch.autosharding.calls import Call
from plait.torch.autosharding.choices import Choice
from plait.torch.autosharding.moves import Mover, refuse_second_derivative
from plait.torch.autosharding.signatures import Signature
from plait.torch.autosharding.splits import TERM, dims_cutting

MAY_COPY = ("reshape", "flatten")
"""They give a view only where the strides allow one."""


class Share(NamedTuple):
    """What a rank has of one call."""

    mover: Mover
    signature: Signature
    choice: Choice
    shapes: Sequence[Shape]
    """Of the whole inputs."""
    local_shape: Shape
    """Of the output, if the call names it."""

    @property
    def summed_dims(self) -> list[int]:
        return dims_cutting(self.choice.produced, TERM.axis)

    @property
    def has_first_term(self) -> bool:
        return not any(self.mover.place[dim] for dim in self.summed_dims)

    def extent(self, position: int, axis: int) -> range:
        length, split = self.shapes[position][axis], self.choice.needs[position].split
        return self.mover.grid.extent(length, axis, split, self.mover.place)


def is_view_of(result: Tensor, given: Tensor) -> bool:
    is_dense = result.layout == given.layout == torch.strided
    return is_dense and result.untyped_storage() is given.untyped_storage()


def is_row_major(local: Tensor, whole_shape: Shape) -> bool:
    """Unlike `is_contiguous`, it heeds an axis of which this rank has one index or none."""
    step = 1
    for length, stride, whole in zip(
        local.shape[::-1], local.stride()[::-1], whole_shape[::-1], strict=True
    ):
        if whole > 1 and stride != step:
            return False
        step *= max(length, 1)
    return True


def _apart_if_thin(share: Share, x: Tensor, result: Tensor) -> Tensor:
    """A part with one row can be viewed where the whole would have been copied."""
    is_thin = any(cut and x.shape[cut.axis] < 2 for cut in share.choice.needs[0].split)
    is_view = is_thin and is_view_of(result, x)
    return result.clone() if is_view and not is_row_major(x, share.shapes[0]) else result


def reshape(share: Share, call: Call) -> Any:
    # A moved tensor may have other strides than the whole one, so even a view may need a copy.
    result = call.args[0].reshape(share.local_shape)
    return _apart_if_thin(share, call.args[0], result) if call.name in MAY_COPY else result


def expand(share: Share, call: Call) -> Any:
    return call.args[0].expand(share.local_shape)


def contiguous(share: Share, call: Call) -> Any:
    return _apart_if_thin(share, call.args[0], call.run())


def with_bias(share: Share, call: Call) -> Any:
    """Only one term has the bias, but each rank finds its gradient."""
    if share.has_first_term or len(share.shapes) < 3:
        return call.run()
    tensors, _ = call.describe(id)
    position = 0 if call.name == "addmm" else 2
    tensors[position] = tensors[position] - tensors[position].detach()
    return call.with_tensors(tensors).run()


def mean(share: Share, call: Call) -> Any:
    if not share.summed_dims:
        return call.run()
    x, labels = call.args[0], share.signature.inputs[0]
    axes = [axis for axis, label in enumerate(labels) if label not in share.signature.output]
    dtype = call.kwargs.get("dtype") or x.dtype
    keeps_dims = len(share.signature.output) == x.ndim
    total = x.sum(axes, keepdim=keeps_dims, dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(share.shapes[0][axis] for axis in axes)).to(dtype)


def embedding(share: Share, call: Call) -> Any:
    """With the vocabulary split, a rank gives zeros for the tokens that others have."""
    if not share.summed_dims:
        return call.run()
    (tokens, table), own = call.args, share.extent(1, 0)
    vocabulary, padding = range(share.shapes[1][0]), call.kwargs["padding_idx"]
    _require_within(tokens, vocabulary, "index out of range in self")
    is_elsewhere = (tokens < own.start) | (tokens >= own.stop)
    if not own:
        table = functional.pad(table, (0, 0, 0, 1))
    is_here = padding is not None and vocabulary[padding] in own
    rows = functional.embedding(
        (tokens - own.start).masked_fill_(is_elsewhere, 0),
        table,
        vocabulary[padding] - own.start if is_here else None,
    )
    return rows.masked_fill_(is_elsewhere[..., None], 0)


def _require_within(indices: Tensor, valid: range, message: str) -> None:
    if ((indices < valid.start) | (indices >= valid.stop)).any():
        raise IndexError(f"{message}: there are {len(valid)}")


def token_losses(share: Share, call: Call) -> Any:
    if not share.summed_dims:
        return call.run()
    scores, targets, ignore_index = call.args
    counts = targets != ignore_index
    _require_within(targets[counts], range(share.shapes[0][1]), "a target is no class")
    group, own = share.mover.group(share.summed_dims), share.extent(0, 1)
    if not own:
        scores = functional.pad(scores, (0, 0) * (scores.ndim - 2) + (0, 1), value=-math.inf)
    losses = _SplitCrossEntropy.apply(scores, targets, counts, own, group)  # type: ignore[no-untyped-call]
    return losses.to(scores.dtype)


class _SplitCrossEntropy(torch.autograd.Function):
    """The classes are split, and no rank sees another's scores. The first gives the whole loss."""

    @staticmethod
    def forward(
        context: Any, scores: Tensor, targets: Tensor, counts: Tensor, own: range, group: Group
    ) -> Tensor:
        wide = torch.promote_types(scores.dtype, torch.float32)
        top = group.allreduce(scores.amax(1, keepdim=True).to(wide), op="max")
        is_here = ((targets >= own.start) & (targets < own.stop)).unsqueeze(1)
        index = (targets.unsqueeze(1) - own.start).masked_fill_(~is_here, 0)
        odds = scores - top
        picked = odds.gather(1, index).masked_fill_(~is_here, 0)
        total, picked = group.allreduce(torch.stack([odds.exp_().sum(1, keepdim=True), picked]))
        context.save_for_backward(odds, total, index, is_here, counts)
        losses = (total.log() - picked).squeeze(1).masked_fill(~counts, 0)
        return losses if group.rank == 0 else torch.zeros_like(losses)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        odds, total, index, is_here, counts = context.saved_tensors
        gradient = gradients[0].masked_fill(~counts, 0).unsqueeze(1)
        result = (odds * (gradient / total)).scatter_add_(1, index, -gradient * is_here)
        return result, None, None, None, None
