"""DDP's buckets and FSDP2's buffers, in the memory of shared arrays.

Both are torch's own, and are told from users' tensors by where they are allocated.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from _plait_torch import patches
from plait import _engine
from plait.calls.operands import Array
from plait.torch.shared_tensors import tensor_in

_LEAST_BYTES = 256 << 10  # calls on shorter ones gain little


def _scratch(nbytes: int) -> Array:
    """Unlike other shared arrays, it is not copied when a `DataLoader` forks its workers."""
    return _engine.make_shared(lambda: np.empty(nbytes, np.uint8), is_scratch=True)


def _gains(group: Any) -> bool:
    return bool(getattr(group, "is_plait", False) and group.group._calls.platform.per_host > 1)


def _is_worth_sharing(count: int, dtype: torch.dtype | None, device: torch.device | None) -> bool:
    is_cpu = device is not None and device.type == "cpu"
    return is_cpu and dtype is not None and count * dtype.itemsize >= _LEAST_BYTES


# DDP

_reducers_to_rebuild: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""For each, whether its buckets are its gradients."""


def _sharing_buckets(are_gradients: bool) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class SharedBuckets(TorchDispatchMode):
        is_plaits = True

        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if function is torch.ops.aten.empty.memory_format and len(args[0]) == 1:
                (count,), dtype = args[0], kwargs.get("dtype")
                if _is_worth_sharing(count, dtype, kwargs.get("device")):
                    nbytes = count * dtype.itemsize
                    memory = _engine.make_shared(
                        lambda: np.empty(nbytes, np.uint8), is_scratch=not are_gradients
                    )
                    return tensor_in(memory, [count], dtype)
            return function(*args, **kwargs)

    return SharedBuckets()  # type: ignore[no-untyped-call]


def make_reducer(make: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    group = model.process_group
    shares = _gains(group) and not torch._C._len_torch_dispatch_stack()
    with _sharing_buckets(model.gradient_as_bucket_view) if shares else contextlib.nullcontext():
        make(model, *args, **kwargs)
    if shares:
        _reducers_to_rebuild[model.reducer] = model.gradient_as_bucket_view
    if getattr(group, "is_plait", False):  # it treats the futures of DDP's C++ apart
        group.backend.futures.ddp_models.add(model)


@torch._disable_dynamo
def rebuild_buckets(rebuild: Callable[[Any], bool], reducer: Any) -> bool:
    """DDP calls it before every forward, and it acts at most once."""
    if reducer not in _reducers_to_rebuild:
        return rebuild(reducer)
    with _sharing_buckets(_reducers_to_rebuild[reducer]):
        has_rebuilt = rebuild(reducer)
    if has_rebuilt:
        del _reducers_to_rebuild[reducer]
    return has_rebuilt


# FSDP2


class Pool:
    """FSDP2 allocates for every call. This keeps as many blocks as it has had in use at once."""

    def __init__(self) -> None:
        self._idle: list[Array] = []
        self._lock = threading.Lock()

    def take(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes, idle = math.prod(size) * dtype.itemsize, self._idle
        with self._lock:
            lengths = [len(block) for block in idle]
            fitting = [length for length in lengths if length >= nbytes]
            block = idle.pop(lengths.index(min(fitting or lengths))) if idle else None
        if block is None or len(block) < nbytes:
            del block
            block = _scratch(nbytes)
        lent = block[:nbytes]
        weakref.finalize(lent, idle.append, block).atexit = False
        return tensor_in(lent, size, dtype)

    def clear(self) -> None:
        self._idle = []


def watch_fsdp() -> None:
    """Importing FSDP2 takes a second, so it is patched only once the program has done that."""
    if "torch.distributed.fsdp._fully_shard._fully_shard" in sys.modules:
        patches.wrap_fsdp(_all_gather, _reduce_scatter)


def _all_gather(call: Any, comm: Any, output_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    _share_next_time(comm, output_tensor, kwargs.get("group"))
    return call(comm, output_tensor, *args, **kwargs)


def _reduce_scatter(call: Any, comm: Any, *args: Any, **kwargs: Any) -> Any:
    """Only its input, since its output becomes the parameters' `grad`."""
    _share_next_time(comm, kwargs.get("input_tensor"), kwargs.get("group"))
    return call(comm, *args, **kwargs)


def _share_next_time(comm: Any, buffer: Tensor | None, group: Any) -> None:
    """Have the next allocation of `comm` come from the pool, if it is one like `buffer`."""
    if torch.compiler.is_compiling() or type(buffer) is not Tensor or not _gains(group):
        return
    count, pool, owner = buffer.numel(), group.backend.buffer_pool, weakref.ref(comm)

    def allocate(size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        this: Any = owner()
        del this.allocate  # the class's own method serves from now on
        if math.prod(size) == count and _is_worth_sharing(count, dtype, device):
            return pool.take(size, dtype)
        return this.allocate(size, dtype=dtype, device=device)

    comm.allocate = allocate
