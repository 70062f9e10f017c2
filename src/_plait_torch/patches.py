"""Every change that plait makes to torch. Other backends and optimizers go the usual way.

Some are needed from `import torch` on, so this module imports nothing of plait's, and imports
torch only inside functions. A patch whose target is missing raises; none is skipped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.library import Library

requested_backend: ContextVar[str | None] = ContextVar("requested_backend", default=None)
"""While torch makes a group, its whole backend string, such as "cpu:plait,cuda:nccl"."""


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a function or method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)
    return patched


def _is_plaits(group: object) -> bool:
    return getattr(group, "is_plait", False)


# At `import torch`.


def before_registration(name: str) -> None:
    import torch.distributed as dist

    class Plugins(dict[str, Any]):
        """Torch gives a group such as "cpu:gloo" no default backend if `keys` shows any plugin.

        Its name is then "undefined". Installing plait must not change other backends' groups.
        """

        def keys(self) -> Any:
            return {key: None for key in self if key != name.upper()}.keys()

    dist.Backend._plugins = Plugins(dist.Backend._plugins)
    _wrap(dist.distributed_c10d, "_new_process_group_helper", _new_process_group)
    dist.monitored_barrier = _wrap(dist.distributed_c10d, "monitored_barrier", _monitored_barrier)


def _new_process_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch does not tell a backend which others share its group."""
    import inspect

    backend = inspect.signature(original).bind(*args, **kwargs).arguments.get("backend")
    token = requested_backend.set(backend)
    try:
        return original(*args, **kwargs)
    finally:
        requested_backend.reset(token)


def _monitored_barrier(
    original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    """Torch's own function refuses every backend that is not named "gloo"."""
    import torch.distributed as dist

    chosen: Any = dist.group.WORLD if group is None else group
    if _is_plaits(chosen):
        return chosen.monitored_barrier(timeout, wait_all_ranks)
    return original(group, timeout, wait_all_ranks)


# At the first plait group.


@functools.cache
def before_first_group() -> Library:
    """Returns the library, whose kernels last as long as the cache keeps it."""
    import torch
    from torch.nn.parallel import DistributedDataParallel

    library = torch.library.Library("_c10d_functional", "IMPL")
    _replace_kernel(library, "all_gather_into_tensor_out", _all_gather_out)
    _replace_kernel(library, "batch_p2p_ops", _batch_p2p)
    _wrap(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)
    _wrap(DistributedDataParallel, "_ddp_init_helper", _make_reducer)
    return library


def _replace_kernel(library: Library, name: str, own: Callable[..., Any]) -> None:
    """For an operator whose C++ bypasses a Python group, which is its last positional argument."""
    import torch
    import torch.distributed as dist
    from torch._C import _distributed_c10d as c10d

    if not hasattr(torch.ops._c10d_functional, name):
        return  # this release has no such operator, so nothing can call it
    usual: Any = torch.library.get_kernel(f"_c10d_functional::{name}", "CPU")

    def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
        group: Any = args[-1]
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        if _is_plaits(group):
            return own(c10d._register_work, *args[:-1], group, **kwargs)
        return usual.call_boxed(keys, *args, **kwargs)

    library.impl(name, kernel, "CPU", with_keyset=True)


def _all_gather_out(
    register_work: Any, x: Tensor, _size: int, group: Any, *, out: Tensor
) -> Tensor:
    register_work(out, group.all_gather_single(out, x))
    return out


def _batch_p2p(
    register_work: Any,
    kinds: list[str],
    peers: list[int],
    tags: list[int],
    tensors: list[Tensor],
    group: Any,
) -> list[Tensor]:
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        start = {"isend": group.send, "irecv": group.recv}[kind]
        results.append(tensor if kind == "irecv" else tensor.new_empty(0))
        register_work(results[-1], start([tensor], peer, tag))
    return results


def _register_builtin_hook(original: Any, model: Any, comm_hook_type: Any) -> None:
    """DDP's C++ hook for float16 needs a typed future, which Python cannot make."""
    import torch.distributed as dist

    halves = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
    if halves and _is_plaits(model.process_group):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
    else:
        original(model, comm_hook_type)


def _make_reducer(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """A group treats the futures of DDP's C++ reducer apart, so it must know its models."""
    original(model, *args, **kwargs)
    if _is_plaits(model.process_group):
        model.process_group.futures.ddp_models.add(model)


# For `AdasumOptimizer`, which gives the wrappers.


@functools.cache
def wrap_scaler_step(wrapper: Callable[..., Any]) -> None:
    """A `GradScaler` knows optimizers by identity, and one that wraps another is two to it."""
    from torch.amp import GradScaler

    _wrap(GradScaler, "step", wrapper)


@functools.cache
def wrap_checkpoint_loads(
    plan_load: Callable[..., Any], broadcast: Callable[..., Any], distribute: Callable[..., Any]
) -> None:
    """A distributed checkpoint has no notion of state that belongs to one rank."""
    from torch.distributed.checkpoint import default_planner, state_dict

    _wrap(default_planner, "create_default_local_load_plan", plan_load)
    _wrap(state_dict, "_broadcast_state_dict", broadcast)
    _wrap(state_dict, "_distribute_state_dict", distribute)
