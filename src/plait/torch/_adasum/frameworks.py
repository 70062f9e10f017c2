"""Adasum under Trainer, accelerate and Lightning, none of which it imports."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from plait.errors import UsageError
from plait.torch._adasum.calls import AdasumState
from plait.torch._adasum.managed import Adasum, average_other_gradients
from plait.torch._adasum.wrappers import if_loaded

_Method = Callable[..., Any]


def use_adasum(
    trainer: object, *, op: str = "adasum", transfer_dtype: torch.dtype | None = None
) -> None:
    """Make a `Trainer` of transformers or Lightning, or an `Accelerator`, train by Adasum.

    Call it before `train`, `fit` or `prepare`. Each optimizer becomes an `AdasumOptimizer`, DDP
    stops averaging, and checkpoints hold every rank's state. On one process nothing changes.

    Each rank accumulates and clips its own gradients, and DDP still broadcasts rank 0's buffers.
    After an overflow on any rank, all skip the step and lower their scale. An optimizer that skips
    `prepare` gets averaged gradients. FSDP, DeepSpeed, and optimizers that move parameters outside
    `step`, such as LOMO and the schedule-free ones, are refused.

    Checkpoints still open without plait. Under transformers and accelerate, ranks from 1 each add a
    file such as adasum_0_rank_3.pt, and one that finds none takes rank 0's state, with a warning.
    Under Lightning all go into the one file, so each rank needs memory for all when it loads.
    """
    state = AdasumState(None, op, transfer_dtype)
    if isinstance(trainer, if_loaded("accelerate", "Accelerator")):
        _in_accelerate(trainer, state)
    elif isinstance(trainer, if_loaded("transformers.trainer", "Trainer")):
        _in_transformers(trainer, state)
    elif any(
        isinstance(trainer, if_loaded(package, "Trainer"))
        for package in ("lightning.pytorch", "pytorch_lightning")
    ):
        _in_lightning(trainer, state)
    else:
        raise UsageError(
            "use_adasum takes a Trainer of transformers or Lightning, or an Accelerator, not "
            f"{type(trainer).__name__}; in a loop of your own, use AdasumOptimizer"
        )


def _wrap(owner: object, name: str, wrapper: _Method, *first: object) -> None:
    """`wrapper` gets `first` and the original. Unlike a closure, this pickles for "ddp_spawn"."""
    original = getattr(owner, name)
    if getattr(original, "func", None) is wrapper:
        raise UsageError("use_adasum was called twice")
    setattr(owner, name, functools.partial(wrapper, *first, original))


def _not_ddp(found: str) -> UsageError:
    return UsageError(f"use_adasum needs the whole model on each rank, as with DDP, not {found}")


# accelerate


def _in_accelerate(accelerator: Any, state: AdasumState) -> None:
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise _not_ddp(kind)
    if accelerator._optimizers:
        raise UsageError("call use_adasum before the optimizer is prepared or training starts")
    if accelerator.num_processes > 1:
        models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        _wrap(accelerator, "prepare_model", _prepare_model, accelerator, models)
        _wrap(accelerator, "prepare_optimizer", _prepare_optimizer, state, models)
        _wrap(accelerator, "backward", _backward, accelerator)
        accelerator.register_save_state_pre_hook(lambda _, __, path: _save(accelerator, path))
        accelerator.register_load_state_pre_hook(lambda _, path: _expect_load(accelerator, path))


def _optimizers(accelerator: Any) -> list[Adasum]:
    return [prepared.optimizer for prepared in accelerator._optimizers]


def _prepare_model(
    accelerator: Any, models: set[nn.Module], original: _Method, *args: Any, **kwargs: Any
) -> Any:
    models.add(model := original(*args, **kwargs))
    for optimizer in _optimizers(accelerator):
        optimizer.take_over(model)
    return model


def _prepare_optimizer(
    state: AdasumState,
    models: set[nn.Module],
    original: _Method,
    optimizer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(optimizer, if_loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        if not isinstance(optimizer.optimizer, Adasum):
            raise UsageError("the optimizer was prepared before use_adasum was called")
        optimizer._is_accelerate_prepared = True  # or it would be wrapped again
    else:
        optimizer = Adasum(optimizer, state)
    prepared = original(optimizer, *args, **kwargs)
    for model in models:
        prepared.optimizer.take_over(model)
    return prepared


def _backward(accelerator: Any, original: _Method, *args: Any, **kwargs: Any) -> Any:
    if not accelerator._optimizers:
        raise UsageError("use_adasum needs the optimizer to go through accelerator.prepare")
    result = original(*args, **kwargs)
    if accelerator.sync_gradients:
        average_other_gradients(_optimizers(accelerator))
    return result


def _files(accelerator: Any, folder: str) -> Iterator[tuple[Adasum, Path]]:
    # No name starts with "optimizer", which Trainer takes for its own.
    for index, optimizer in enumerate(_optimizers(accelerator)):
        yield optimizer, Path(folder, f"adasum_{index}_rank_{{}}.pt")


def _save(accelerator: Any, folder: str) -> None:
    for optimizer, pattern in _files(accelerator, folder):
        optimizer.save_own(pattern)


def _expect_load(accelerator: Any, folder: str) -> None:
    for optimizer, pattern in _files(accelerator, folder):
        optimizer.own_file = pattern


# The Trainer of transformers, which runs on accelerate but has checkpoints of its own.


def _in_transformers(trainer: Any, state: AdasumState) -> None:
    _in_accelerate(accelerator := trainer.accelerator, state)
    if accelerator.num_processes > 1:
        # It scales each rank's loss by its share of the tokens, which is right only for an average.
        trainer.args.average_tokens_across_devices = False
        _wrap(trainer, "_save_optimizer_and_scheduler", _save_in_trainer, accelerator)
        _wrap(trainer, "_load_optimizer_and_scheduler", _load_in_trainer, accelerator)


def _save_in_trainer(accelerator: Any, original: _Method, folder: str) -> None:
    _save(accelerator, folder)
    original(folder)
    accelerator.wait_for_everyone()  # rank 0 goes on to delete older checkpoints


def _load_in_trainer(accelerator: Any, original: _Method, folder: str | None) -> None:
    if folder is not None:
        _expect_load(accelerator, folder)
    original(folder)


# Lightning


def _in_lightning(trainer: Any, state: AdasumState) -> None:
    strategy = trainer.strategy
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "SingleDeviceStrategy" in kinds:
        return
    if "DDPStrategy" not in kinds or "DeepSpeedStrategy" in kinds:
        raise _not_ddp(type(strategy).__name__)
    if trainer.state.status == "running":
        raise UsageError("call use_adasum before training starts")
    _wrap(strategy, "setup_optimizers", _setup_optimizers, strategy, state)
    _wrap(strategy, "optimizer_state", _optimizer_state)


def _setup_optimizers(strategy: Any, state: AdasumState, original: _Method, trainer: Any) -> None:
    original(trainer)
    strategy.optimizers = [Adasum(optimizer, state) for optimizer in strategy.optimizers]
    for optimizer in strategy.optimizers:
        optimizer.take_over(strategy.model)


def _optimizer_state(original: _Method, optimizer: Optimizer) -> Any:
    """A checkpoint is one file, which Lightning moves and deletes, so it must hold all ranks'."""
    inner = getattr(optimizer, "_optimizer", optimizer)  # of a LightningOptimizer
    return inner.gathered_state_dict() if isinstance(inner, Adasum) else original(optimizer)
