"""The AdasumOptimizer that a framework drives, with the DDP models whose averaging it replaces.

Under "plait_adasum", its state also has `steps`, and under Lightning `others`: the states of ranks
1 and up.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from plait.errors import UsageError
from plait.torch._adasum.calls import AdasumState
from plait.torch._adasum.optimizer import KEY, AdasumOptimizer

_STEP_IN_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")


class _Unsynchronized(DistributedDataParallel):
    """Always as within `no_sync`. A plain flag would not do, since Lightning sets it again."""

    @property
    def require_backward_grad_sync(self) -> bool:
        return False

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, _: bool) -> None:
        pass


class Adasum(AdasumOptimizer):
    """Frameworks show the class's name in their logs."""

    # Frameworks refuse to clip for an optimizer that unscales by itself, miss its skipped steps,
    # and save only rank 0's scale. So every rank's GradScaler skips, and lowers its scale.
    _step_supports_amp_scaling = False

    def __init__(self, optimizer: Optimizer, state: AdasumState) -> None:
        name = type(optimizer).__name__
        if isinstance(optimizer, AdasumOptimizer):
            raise UsageError("use_adasum wraps the optimizer itself: give it the plain one")
        if name in _STEP_IN_BACKWARD or hasattr(optimizer, "eval"):  # the latter is schedule-free
            raise UsageError(f"{name} moves the parameters outside step(), where Adasum cannot see")
        self._unequal: list[Tensor] = []
        self._models: dict[DistributedDataParallel, None] = {}  # in one order on all ranks
        self._steps = 0
        self.own_file: Path | None = None
        """Where the next `load_state_dict` looks for this rank's state, with {} for the rank."""
        super().__init__(optimizer, op=state.op, transfer_dtype=state.transfer_dtype)

    def __eq__(self, other: object) -> bool:
        """Frameworks find a scheduler's optimizer by comparing, and it has the inner one."""
        return other is self or other is self.optimizer

    def __hash__(self) -> int:
        return hash(self.optimizer)

    def _equalize(self, parameters: Sequence[Tensor]) -> None:
        """Put off until the step: the framework may not have moved them to their device yet."""
        self._watch_for_wrappers(parameters)
        self._unequal.extend(parameters)

    def take_over(self, model: nn.Module) -> None:
        """Stop the averaging of each DDP in `model` that has parameters of this optimizer."""
        own = set(self._parameters())
        for ddp in model.modules():
            if isinstance(ddp, DistributedDataParallel) and not own.isdisjoint(ddp.parameters()):
                ddp.__class__ = _Unsynchronized
                ddp.static_graph = False  # or its first backward would average even so
                self._models[ddp] = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._unequal:
            super()._equalize(self._unequal)
            self._unequal.clear()
        loss = super().step(closure)
        self._steps += 1
        self._ask_for_buffers()
        return loss

    def _found_anywhere(self, found_inf: Tensor | float) -> Tensor:
        self._ask_for_buffers()  # after an overflow, `step` is not called
        return super()._found_anywhere(found_inf)

    def _ask_for_buffers(self) -> None:
        """The next forward gives rank 0's buffers to all, as after a backward that averages."""
        for ddp in self._models:
            ddp.require_forward_param_sync = True

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state[KEY]["steps"] = self._steps
        return state

    def gathered_state_dict(self) -> dict[str, Any]:
        """All ranks call it. Rank 0's has the others' too, where a plain optimizer ignores them."""
        state, group = self.state_dict(), self._adasum.group
        if group.rank():
            own = tree_map_only(Tensor, Tensor.cpu, state["state"])
            dist.send_object_list([own], group=group, group_dst=0)
            return state
        state[KEY]["others"] = []
        for rank in range(1, group.size()):  # one at a time, since NCCL stages them on the GPU
            dist.recv_object_list(received := [None], group=group, group_src=rank)
            state[KEY]["others"] += received
        return state

    def save_own(self, pattern: Path) -> None:
        """The framework saves rank 0's."""
        if rank := self._adasum.group.rank():
            file = _for_rank(pattern, rank)
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.state_dict(), partial := file.with_suffix(".partial"))
            partial.replace(file)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pattern, self.own_file = self.own_file, None
        if pattern and (saved := state_dict.get(KEY)):
            file = _for_rank(pattern, self._adasum.group.rank() % saved["size"])
            if file.exists():
                own = torch.load(file, map_location="cpu", weights_only=True)
                if own[KEY] == saved:  # or it is left from an earlier checkpoint in that folder
                    state_dict = own
        super().load_state_dict(state_dict)
        self._steps = state_dict.get(KEY, {}).get("steps", self._steps)


def _for_rank(pattern: Path, rank: int) -> Path:
    return pattern.with_name(pattern.name.format(rank))


def average_other_gradients(optimizers: Sequence[Adasum]) -> None:
    """As DDP would have, for parameters that an optimizer unknown to the framework may step."""
    own = {parameter for each in optimizers for parameter in each._parameters()}
    for model in dict.fromkeys(model for each in optimizers for model in each._models):
        if others := [p for p in model.parameters() if p.requires_grad and p not in own]:
            used = torch.tensor([int(p.grad is not None) for p in others], device=others[0].device)
            dist.all_reduce(used, group=model.process_group)
            for each in itertools.compress(others, used.tolist()):
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                dist.all_reduce(
                    each.grad.div_(model.process_group.size()), group=model.process_group
                )
