"""Functions that are easier to split when they are written with others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function, redispatch_function

from plait.torch.autosharding.calls import Call


def token_losses(scores: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """The cross entropy of each token."""
    if has_torch_function((scores, targets)):
        tensors = scores, targets
        losses: Tensor = handle_torch_function(token_losses, tensors, *tensors, ignore_index)
        return losses
    return functional.cross_entropy(scores, targets, ignore_index=ignore_index, reduction="none")


def _cross_entropy(call: Call) -> Any:
    (scores, targets), options = call.args, call.kwargs
    if any(options[name] is not None for name in ("weight", "size_average", "reduce")):
        return NotImplemented
    if options["label_smoothing"] or options["reduction"] not in ("none", "sum", "mean"):
        return NotImplemented
    if targets.dtype != torch.long or not 0 < targets.ndim == scores.ndim - 1:
        return NotImplemented
    losses = token_losses(scores, targets, options["ignore_index"])
    if options["reduction"] == "none":
        return losses
    # In half precision the sum would overflow before it is divided.
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if options["reduction"] == "mean":
        total = total / (targets != options["ignore_index"]).sum()
    return total.to(losses.dtype)


def _like_another(call: Call) -> Any:
    """The other tensor lends only its shape or its dtype, so it need not move."""
    if len(call.args) < 2 or not isinstance(other := call.args[1], Tensor):
        return NotImplemented
    if call.name in ("to", "type_as"):
        return call.args[0].to(other.device, other.dtype, *call.args[2:], **call.kwargs)
    return getattr(call.args[0], call.name.removesuffix("_as"))(other.shape)


def _new(call: Call) -> Any:
    model = torch.empty(0, dtype=call.args[0].dtype, device="cpu")
    return call.function(model, *call.args[1:], **call.kwargs)


def _by_its_parts(call: Call) -> Any:
    return redispatch_function(call.function, (), call.args, call.kwargs)


REWRITES: dict[Callable[..., Any], Callable[[Call], Any]] = {
    functional.cross_entropy: _cross_entropy,
    functional.multi_head_attention_forward: _by_its_parts,
    **dict.fromkeys(
        (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as),
        _like_another,
    ),
    **dict.fromkeys(
        (Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor),
        _new,
    ),
}
"""Each returns NotImplemented for a call that it leaves as it is."""
