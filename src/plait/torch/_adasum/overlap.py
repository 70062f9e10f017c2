"""Stepping one bucket while those before it are exchanged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from plait.torch._adasum.buckets import Bucket
from plait.torch._adasum.calls import AdasumState

_PER_PARAMETER = (
    torch.optim.Adadelta,
    torch.optim.Adafactor,
    torch.optim.Adagrad,
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.AdamW,
    torch.optim.ASGD,
    torch.optim.Muon,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
    torch.optim.Rprop,
    torch.optim.SGD,
    torch.optim.SparseAdam,
)


def can_step_in_parts(optimizer: Optimizer) -> bool:
    """A subclass, a hook or a replaced `step` may count steps, or look at all parameters."""
    if type(optimizer) not in _PER_PARAMETER:
        return False
    if (step := vars(optimizer).get("step")) is not None:
        is_schedulers = hasattr(step, "_wrapped_by_lr_sched")  # which only notes the call
        if not is_schedulers or step.__wrapped__ is not type(optimizer).step:
            return False
    return not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def step_only(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    groups, chosen = optimizer.param_groups, set(map(id, parameters))
    parts = (
        group | {"params": [p for p in group["params"] if id(p) in chosen]} for group in groups
    )
    try:
        optimizer.param_groups = [part for part in parts if part["params"]]
        optimizer.step()
    finally:
        optimizer.param_groups = groups


@contextlib.contextmanager
def exchanging(state: AdasumState, buckets: Sequence[Bucket]) -> Iterator[Callable[[Bucket], None]]:
    """Gives a function that starts a bucket's exchange. None is still running after the block."""
    if len(buckets) < 2 or not all(bucket.flat.is_cpu for bucket in buckets):
        yield lambda bucket: _exchange(state, bucket)
    elif getattr(state.group, "is_plait", False):
        with contextlib.ExitStack() as waits:

            def start(bucket: Bucket) -> None:
                work = state.start(bucket.flat, bucket.sizes, detach=True)
                assert work is not None
                waits.callback(work.wait)

            yield start
    else:  # Python drives another backend's sends and receives
        futures: list[Future[None]] = []

        def after(previous: list[Future[None]], bucket: Bucket) -> None:
            for future in previous:
                future.result()  # after a failure, each further bucket would wait for its timeout
            _exchange(state, bucket)

        with ThreadPoolExecutor(1, "plait-adasum") as thread:
            yield lambda bucket: futures.append(thread.submit(after, futures[-1:], bucket))
        futures[-1].result()


def _exchange(state: AdasumState, bucket: Bucket) -> None:
    state.start(bucket.flat, bucket.sizes)
