"""Notices wrappers of a model that leave Adasum nothing to combine, whenever they were applied."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from plait.errors import UsageError

_NEEDS = "AdasumOptimizer needs each rank's own step on the whole parameters, but"
AVERAGED = (
    f"{_NEEDS} the ranks' gradients were made equal during backward, as DistributedDataParallel "
    "and replicate do. The result would be a plain average. Under Trainer, accelerate or "
    "Lightning, call plait.torch.use_adasum instead. Otherwise train the model unwrapped, or keep "
    "DDP from averaging with no_sync() or "
    "register_comm_hook(None, torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks."
    "noop_hook), or give DDP plait.torch.adasum_hook and use a plain optimizer"
)


def refuse_sharded(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    if isinstance(optimizer, if_loaded("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        raise UsageError(f"{_NEEDS} a ZeroRedundancyOptimizer steps only a shard of them")
    dtensor = if_loaded("torch.distributed.tensor", "DTensor")
    for parameter in parameters:
        if isinstance(parameter, dtensor) or getattr(parameter, "_fsdp_flattened", False):
            raise UsageError(
                f"{_NEEDS} a parameter is a DTensor or belongs to FSDP, which averages the "
                "gradients. Train the model unwrapped, or use a plain optimizer"
            )


def refuse_if_replaced() -> None:
    """For a step in which no rank has a gradient, as after `fully_shard` replaces parameters."""
    from torch.distributed._composable_state import _module_state_mapping

    sharded = if_loaded("torch.distributed.fsdp", "FSDPModule")
    for module in list(_module_state_mapping):
        if isinstance(module, sharded) and any(p.grad is not None for p in module.parameters()):
            raise UsageError(
                f"{_NEEDS} its parameters have no gradients, while those that FSDP has put in "
                "their place do. Train the model unwrapped, or use a plain optimizer"
            )


def if_loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. Nobody has an instance unless its module has been imported."""
    return getattr(sys.modules.get(module), name, ())


class GradientWatch:
    """Finds the gradients that were rewritten between their accumulation and the end of backward.

    That is where DDP and its kin reduce them. Clipping and unscaling come later, and do not count.
    """

    def __init__(self) -> None:
        self._hooks: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._accumulated: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        self._backward = -1
        self._rewritten: set[Tensor] = set()

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter in self._hooks or not parameter.is_floating_point():
                continue
            if parameter.is_inference() or not parameter.is_leaf:
                continue
            is_trained = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen one takes no hook, but may thaw later
            hook = parameter.register_post_accumulate_grad_hook(self._note)
            parameter.requires_grad_(is_trained)
            self._hooks[parameter] = hook
            # Run first: a wrapper may reduce in a hook of the same kind, as compiled DDP does.
            hooks = hook.hooks_dict_ref()
            for other in [key for key in hooks if key != hook.id]:
                hooks[other] = hooks.pop(other)

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    @torch._disable_dynamo
    def _note(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        self._accumulated[parameter] = weakref.ref(gradient), gradient._version
        if (backward := torch._C._current_graph_task_id()) not in (-1, self._backward):
            self._backward = backward
            # Queued from within a callback, it runs after those that wrappers queue later on.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._compare))

    def _compare(self) -> None:
        accumulated, self._accumulated = self._accumulated, {}
        for parameter, (before, version) in accumulated.items():
            gradient = parameter.grad
            if gradient is not None and (gradient is not before() or gradient._version != version):
                self._rewritten.add(parameter)

    def take(self, parameters: Sequence[Tensor]) -> list[bool]:
        """Whether each one's gradient has been rewritten since the last call."""
        self._compare()  # compiled autograd runs no callbacks
        rewritten, self._rewritten = self._rewritten, set()
        return [parameter in rewritten for parameter in parameters]


def have_equal_gradients(parameters: Sequence[Tensor], group: dist.ProcessGroup) -> bool:
    """Whether all ranks have the same ones, and some are not zero. All ranks call it."""
    has_values = False
    for parameter in sorted(parameters, key=Tensor.numel):  # the first mostly settles it
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        own = gradient.to_dense().contiguous()
        dist.broadcast(first := own.clone(), group=group, group_src=0)
        differs = (own != first).any().to(torch.int32).view(1)
        dist.all_reduce(differs, dist.ReduceOp.MAX, group)
        if differs.item():
            return False
        has_values |= bool(own.any())
    return has_values
