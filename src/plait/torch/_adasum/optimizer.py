"""Adasum of the steps that each rank's own optimizer takes."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from _plait_torch import patches
from plait.errors import UsageError
from plait.torch._adasum import buckets, overlap, rank_state, wrappers
from plait.torch._adasum.calls import FLOATS, AdasumState
from plait.utils import logs

KEY = "plait_adasum"
_VERSION = 2


class AdasumOptimizer(Optimizer):
    """Each rank steps `optimizer` on its own gradients, and all then move by Adasum of the steps.

    Parameters start as rank 0's and stay equal on all ranks, but each rank has its own optimizer
    state. A model whose gradients DDP or FSDP averages is refused.

    A parameter without a gradient takes a step of zero, and an entry that is infinite or NaN stays
    as it is. With a `transfer_dtype` of float16, steps under about 3e-8 become zero. The two-level
    forms of `op` need plait's backend. With a `GradScaler`, only the ranks that overflow lower
    their scale, and `unscale_` takes this optimizer or the inner one.

    DDP is fine under `no_sync()`, with torch's `noop_hook`, or within smaller groups that Adasum
    then combines. An average that the program takes itself after backward is not noticed.

    On the CPU, one bucket is exchanged while the next is stepped, if `optimizer` is of one of
    `torch.optim`'s own classes other than LBFGS, and has no step hooks.
    """

    # GradScaler then calls `step` even after an overflow, so that the ranks can skip together.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        process_group: dist.ProcessGroup | None = None,
        *,
        op: str = "adasum",
        transfer_dtype: torch.dtype | None = None,
    ) -> None:
        # The base's constructor would make a second set of groups and state.
        self.optimizer = optimizer
        self._adasum = AdasumState(process_group, op, transfer_dtype)
        self._buckets: list[buckets.Bucket] = []
        self._layout: list[tuple[object, ...]] = []
        self._watch = wrappers.GradientWatch()
        weakref.finalize(self, self._watch.close)
        patches.wrap_scaler_step(_scaler_step)
        self._equalize(self._parameters())

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are those of the inner optimizer."""
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("an AdasumOptimizer cannot be pickled or copied; save its state_dict()")

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _equalize(self, parameters: Sequence[Tensor]) -> None:
        group = self._adasum.group
        self._watch_for_wrappers(parameters)
        for parameter in parameters:
            if parameter.requires_grad and parameter.dtype not in FLOATS:
                raise UsageError(f"Adasum is not defined for a parameter of {parameter.dtype}")
        for parameter in parameters:
            dist.broadcast(dense := parameter.detach().contiguous(), group=group, group_src=0)
            parameter.data.copy_(dense)

    def _watch_for_wrappers(self, parameters: Sequence[Tensor]) -> None:
        if self._adasum.group.size() > 1:
            wrappers.refuse_sharded(self.optimizer, parameters)
            self._watch.add(parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call it."""
        self.optimizer.add_param_group(param_group)
        self._equalize(self.param_groups[-1]["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """All ranks call it. If it raises, the parameters are as they were."""
        self._watch_for_wrappers(self._parameters())  # a framework may have swapped them
        if self._overflowed_anywhere():
            return None
        self._fill_buckets(self._agree(has_run_backward=closure is None))
        try:
            loss = self._exchange_steps(closure)
        finally:
            for bucket in self._buckets:
                bucket.restore()
        for bucket in self._buckets:  # only now, since a sum cannot be taken back exactly
            bucket.add_deltas()
        return loss

    def _exchange_steps(self, closure: Callable[[], Any] | None) -> Any:
        """Leave Adasum of the ranks' steps in the buckets."""
        loss, in_parts = None, bool(self._buckets) and overlap.can_step_in_parts(self.optimizer)
        if closure is not None or not in_parts:
            for bucket in self._buckets:
                bucket.save()
        with torch.enable_grad():
            if not in_parts:
                loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
            elif closure is not None:
                loss = closure()
        if closure is not None:
            known = {parameter for bucket in self._buckets for parameter in bucket.parameters}
            if thawed := [p for p in self._agree(has_run_backward=True) if p not in known]:
                if not in_parts:  # they have moved, and their old values are gone
                    raise UsageError("the closure thawed parameters: do that before step()")
                self._buckets += buckets.fill(thawed, self._adasum.transfer_dtype)
                self._layout = []
        with overlap.exchanging(self._adasum, self._buckets) as start:
            for bucket in self._buckets:
                if in_parts:
                    bucket.save()
                    overlap.step_only(self.optimizer, bucket.parameters)
                bucket.take_deltas()
                start(bucket)
        return loss

    def _agree(self, *, has_run_backward: bool) -> list[Tensor]:
        """Return the parameters that some rank may step, and refuse averaged gradients.

        The ranks decide together, so that none is left waiting for one that has raised.
        """
        group, parameters = self._adasum.group, self._parameters()
        is_trained = [p.requires_grad or p.grad is not None for p in parameters]
        if group.size() > 1 and parameters:
            own = [
                is_trained,
                self._watch.take(parameters),
                [p.grad is not None for p in parameters],
            ]
            flags = torch.tensor(own, dtype=torch.uint8, device=parameters[0].device)
            dist.all_reduce(flags, dist.ReduceOp.MAX, group)
            is_trained, is_rewritten, has_gradient = flags.tolist()
            if has_run_backward and any(is_trained) and not any(has_gradient):
                wrappers.refuse_if_replaced()
            rewritten = list(itertools.compress(parameters, is_rewritten))
            if wrappers.have_equal_gradients(rewritten, group):
                raise UsageError(wrappers.AVERAGED)
        return list(itertools.compress(parameters, is_trained))

    def _found_anywhere(self, found_inf: Tensor | float) -> Tensor:
        device = self._parameters()[0].device
        found = torch.as_tensor(found_inf, dtype=torch.float32).to(device, copy=True)
        dist.all_reduce(found.view(1), dist.ReduceOp.MAX, self._adasum.group)
        return found

    def _overflowed_anywhere(self) -> bool:
        """GradScaler leaves `found_inf` here, and `grad_scale` unless it has unscaled already."""
        if (found := vars(self).get("found_inf")) is None:
            return False
        if self._found_anywhere(found).item():
            return True
        if (scale := vars(self).get("grad_scale")) is not None:
            inverse = scale.double().reciprocal().float().reshape(())
            for gradient in (p.grad for p in self._parameters() if p.grad is not None):
                gradient.mul_(inverse.to(gradient.device))
        return False

    def _fill_buckets(self, trained: list[Tensor]) -> None:
        layout: list[tuple[object, ...]] = [(id(p), p.device, p.dtype, p.shape) for p in trained]
        if not layout or layout != self._layout:
            self._buckets, self._layout = [], []  # free the old copy first
            self._buckets = buckets.fill(dict.fromkeys(trained), self._adasum.transfer_dtype)
            self._layout = layout

    def state_dict(self) -> dict[str, Any]:
        """This rank's. Except on rank 0, the names of its entries end with the rank.

        It is the inner optimizer's, with the format's version under "plait_adasum". A distributed
        checkpoint stores `param_groups` once, so those must be equal on all ranks.
        """
        group, inner = self._adasum.group, self.optimizer.state_dict()
        # A distributed checkpoint loads into what this returns.
        patches.wrap_checkpoint_loads(
            rank_state.plan_load, rank_state.broadcast, rank_state.distribute
        )
        state = rank_state.named_for(group.rank(), inner["state"])
        return inner | {"state": state, KEY: {"version": _VERSION, "size": group.size()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The inner optimizer's own will do too."""
        group, inner = self._adasum.group, dict(state_dict)
        saved = inner.pop(KEY, None)
        if saved and saved.get("version") not in range(1, _VERSION + 1):
            found = f"version {saved.get('version')}"
            raise UsageError(f"the state has {found}, and this plait reads up to {_VERSION}")
        if saved and "others" in saved:  # gathered into one file
            states = [inner["state"], *saved["others"]]
            inner["state"] = states[group.rank() % len(states)]
        inner["state"], owner = rank_state.taken_by(group.rank(), inner["state"])
        if saved:
            owner = saved.get("rank", owner)  # version 1 has it here, and not in the names
            if (owner, saved["size"]) != (group.rank(), group.size()):
                logs.warn(
                    f"rank {group.rank()} of {group.size()} loads the optimizer state of rank "
                    f"{owner} of {saved['size']}, so it will not resume exactly"
                )
        self.optimizer.load_state_dict(inner)


def _scaler_step(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """`GradScaler.step`, for which `unscale_` of the inner optimizer counts as of the outer."""
    if isinstance(optimizer, AdasumOptimizer) and scaler.is_enabled():
        records = scaler._per_optimizer_states
        inner: Any = optimizer
        while isinstance(inner := getattr(inner, "optimizer", None), Optimizer):
            if id(inner) in records and records[id(inner)]["stage"] is OptState.UNSCALED:
                if records[id(optimizer)]["stage"] is not OptState.READY:
                    raise UsageError(
                        "the gradients were unscaled twice: call unscale_ on the AdasumOptimizer "
                        "or on its inner optimizer, but not on both"
                    )
                records[id(optimizer)] = records.pop(id(inner))
        if not optimizer._step_supports_amp_scaling:  # the scaler skips, so it must hear of all
            if (record := records[id(optimizer)])["stage"] is OptState.READY:
                scaler.unscale_(optimizer)
            own = sum(each.item() for each in record["found_inf_per_device"].values())
            found = optimizer._found_anywhere(own)
            record["found_inf_per_device"] = {found.device: found}
    return original(scaler, optimizer, *args, **kwargs)
