"""Parts of torch whose C++ would bypass a Python process group. Other groups go the usual way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from plait.torch.backend.process_group import ProcessGroup


def _all_gather_out(x: Tensor, _size: int, group: ProcessGroup, *, out: Tensor) -> Tensor:
    c10d._register_work(out, group.all_gather_single(out, x))
    return out


def _batch_p2p(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor], group: ProcessGroup
) -> list[Tensor]:
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        start = {"isend": group.send, "irecv": group.recv}[kind]
        results.append(tensor if kind == "irecv" else tensor.new_empty(0))
        c10d._register_work(results[-1], start([tensor], peer, tag))
    return results


def _replace_kernel(library: torch.library.Library, name: str, own: Callable[..., Any]) -> None:
    """The operator's last positional argument is its group."""
    if not hasattr(torch.ops._c10d_functional, name):
        return
    usual: Any = torch.library.get_kernel(f"_c10d_functional::{name}", "CPU")

    def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
        group: Any = args[-1]
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        if isinstance(group, ProcessGroup):
            return own(*args[:-1], group, **kwargs)
        return usual.call_boxed(keys, *args, **kwargs)

    library.impl(name, kernel, "CPU", with_keyset=True)


def _replace_builtin_hook() -> None:
    """DDP's C++ hook for float16 needs a typed future, which Python cannot make."""
    usual: Any = DistributedDataParallel._register_builtin_comm_hook

    @functools.wraps(usual)
    def register(model: Any, comm_hook_type: Any) -> None:
        halves = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        if halves and isinstance(model.process_group, ProcessGroup):
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        else:
            usual(model, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register  # type: ignore[method-assign]


@functools.cache
def install() -> object:
    """Returns the library, whose kernels last as long as the cache keeps it."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    _replace_kernel(library, "all_gather_into_tensor_out", _all_gather_out)
    _replace_kernel(library, "batch_p2p_ops", _batch_p2p)
    _replace_builtin_hook()
    return library
