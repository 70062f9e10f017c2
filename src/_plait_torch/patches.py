"""Every change that plait makes to torch. Other backends and optimizers go the usual way.

Some are needed from `import torch` on, so this module imports nothing of plait's, and imports
torch only inside functions. A patch whose target is missing raises; none is skipped.
"""

from __future__ import annotations

import contextlib
import functools
import os
import types
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.library import Library

name_asked_for: ContextVar[str] = ContextVar("name_asked_for", default="")
"""While torch 2.13 makes a group of plait's in another backend's place, that one's name."""


@functools.cache
def has_python_backends() -> bool:
    """From torch 2.14. A nightly's version does not tell which side of that change it is on."""
    from torch._C import _distributed_c10d as c10d

    return hasattr(c10d._DistributedBackendOptions, "process_group")


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """As `_wrap`, for a function that a program may have imported by name already."""

    def patched(*args: Any, _wrapped: Any, **kwargs: Any) -> Any:
        return _wrapped(*args, **kwargs)

    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__ = function.__defaults__
    function.__code__, function.__defaults__ = patched.__code__, None
    function.__kwdefaults__ = {"_wrapped": functools.partial(wrapper, original)}


def _is_plaits(group: object) -> bool:
    return getattr(group, "is_plait", False)


# At `import torch`.


def before_registration(name: str) -> None:
    """Torch 2.13 gives a group such as "cpu:gloo" no default backend if `keys` shows any plugin.

    Its name is then "undefined". Installing plait must not change other backends' groups.
    """
    import torch.distributed as dist

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return {key: None for key in self if key != name.upper()}.keys()

    if not has_python_backends():
        dist.Backend._plugins = Plugins(dist.Backend._plugins)


# At `import torch`, with PLAIT_REPLACE=gloo.


@functools.cache
def replace_gloo(name: str, create: Callable[..., Any]) -> None:
    import torch.distributed as dist

    if has_python_backends():
        dist.distributed_c10d._register_builtin_gloo_backend()  # type: ignore[attr-defined]
        gloo = dist.Backend._plugins["GLOO"]
        creator = functools.partial(_create_in_gloos_place, gloo.creator_fn, create)
        dist.Backend._plugins["GLOO"] = gloo._replace(creator_fn=creator)
    else:
        renaming = functools.partial(_make_group_by_another_name, name)
        _wrap(dist.distributed_c10d, "_new_process_group_helper", renaming)


def _leave_to_gloo(reason: str) -> None:
    warnings.warn(f"PLAIT_REPLACE=gloo leaves this group to Gloo: {reason}", stacklevel=1)


def _create_in_gloos_place(gloo: Any, create: Any, options: Any, backend_options: Any) -> Any:
    if options.enable_reconfigure:
        _leave_to_gloo("plait has no `reconfigure`")
        return gloo(options, backend_options)
    return create(options, backend_options)


def _make_group_by_another_name(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    import inspect

    import torch.distributed as dist

    call = inspect.signature(original).bind(*args, **kwargs)
    asked = call.arguments["backend"]
    config = dist.BackendConfig(asked)
    backends = config.get_device_backend_map()
    if "gloo" not in backends.values():
        return original(*args, **kwargs)
    if set(backends.values()) != {"gloo"}:
        _leave_to_gloo(f'plait can share "{config}" with another backend only from torch 2.14')
        return original(*args, **kwargs)
    call.arguments["backend"] = ",".join(f"{device}:{name}" for device in backends)
    token = name_asked_for.set("gloo")
    try:
        group, store = original(*call.args, **call.kwargs)
    finally:
        name_asked_for.reset(token)
    if _is_plaits(group):
        world = dist.distributed_c10d._world
        world.pg_map[group], world.pg_backend_config[group] = (asked, store), str(config)
    return group, store


# At the first plait group. The callers give the wrappers that need more of plait.


@functools.cache
def wrap_ddp(make_reducer: Callable[..., Any], rebuild_buckets: Callable[..., Any]) -> None:
    """A group must know its models, and DDP has no way to be told where its buckets should lie."""
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    _wrap(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)
    _wrap(DistributedDataParallel, "_get_ddp_logging_data", _logging_data)
    _wrap(DistributedDataParallel, "_ddp_init_helper", make_reducer)
    _wrap(dist.Reducer, "_rebuild_buckets", rebuild_buckets)


def _logging_data(original: Any, model: Any) -> Any:
    """C++ must not learn a group's given name, so it leaves out that name and Gloo's settings."""
    data, group = original(model), model.process_group
    if _is_plaits(group):
        data["backend_name"] = group.name()
        if group.name() == "gloo":
            for variable in ("GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT"):
                data[variable.lower()] = os.environ.get(variable, "N/A")
            data["gloo_num_threads"] = group.backend.options._threads
    return data


def _register_builtin_hook(original: Any, model: Any, comm_hook_type: Any) -> None:
    """DDP's C++ hook for float16 needs a typed future, which Python cannot make."""
    import torch.distributed as dist

    halves = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
    if halves and _is_plaits(model.process_group):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
    else:
        original(model, comm_hook_type)


@functools.cache
def wrap_fsdp(all_gather: Callable[..., Any], reduce_scatter: Callable[..., Any]) -> None:
    """FSDP2's default collectives learn their group only when they are called."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    _wrap(collectives.DefaultAllGather, "__call__", all_gather)
    _wrap(collectives.DefaultReduceScatter, "__call__", reduce_scatter)


# At the first plait group, from torch 2.14.


@functools.cache
def wrap_for_backend(attach_hook: Callable[..., Any], make_shrunk: Callable[..., Any]) -> None:
    """Torch tells a backend neither of the hooks that C++ attaches, nor of a shrunk group."""
    import torch
    import torch.distributed as dist

    c10d: Any = torch._C._distributed_c10d
    _wrap(c10d.FlightRecorderHook, "attach", attach_hook)
    _wrap(c10d.NanCheckHook, "attach", attach_hook)
    _wrap(dist.distributed_c10d, "_create_shrunk_process_group", make_shrunk)


# At the first plait group, on torch 2.13, where some code bypasses a group that has no C++ backend.


@functools.cache
def stand_in_for_backend(register_group: Callable[..., Any]) -> Library:
    """Returns the library, whose kernels last as long as the cache keeps it."""
    import torch
    import torch.distributed as dist

    library = torch.library.Library("_c10d_functional", "IMPL")
    _replace_kernel(library, "all_gather_into_tensor_out", _all_gather_out)
    _replace_kernel(library, "batch_p2p_ops", _batch_p2p)
    _wrap(dist.distributed_c10d, "_register_pg_in_world", register_group)
    _wrap_in_place(dist.distributed_c10d.monitored_barrier, _monitored_barrier)
    _wrap_in_place(dist.distributed_c10d._set_pg_timeout, _set_timeout)
    return library


def _or_default(group: Any) -> Any:
    import torch.distributed as dist

    return dist.group.WORLD if group is None else group


def _monitored_barrier(
    original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    if _is_plaits(chosen := _or_default(group)):
        return chosen.monitored_barrier(timeout, wait_all_ranks)
    return original(group, timeout, wait_all_ranks)


def _set_timeout(original: Any, timeout: Any, group: Any = None) -> None:
    if _is_plaits(chosen := _or_default(group)):
        chosen.set_timeout(timeout)
    else:
        original(timeout, group)


def _replace_kernel(library: Library, name: str, own: Callable[..., Any]) -> None:
    """For an operator whose C++ bypasses a Python group, which is its last positional argument."""
    import torch
    import torch.distributed as dist
    from torch._C import _distributed_c10d as c10d

    def kernel(usual: Any, keys: object, *args: Any, **kwargs: Any) -> Any:
        group: Any = args[-1]
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        if _is_plaits(group):
            return own(c10d._register_work, *args[:-1], group, **kwargs)
        return usual.call_boxed(keys, *args, **kwargs)

    for device in ("CPU", "CUDA"):
        usual = torch.library.get_kernel(f"_c10d_functional::{name}", device)
        library.impl(name, functools.partial(kernel, usual), device, with_keyset=True)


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


# For `autoshard`.


@contextlib.contextmanager
def converting_inputs_of_custom_functions(convert: Callable[[Any], Any]) -> Iterator[None]:
    """`Function.apply` does not ask `__torch_function__`."""
    from torch.autograd import Function

    function: Any = Function
    original = vars(function)["apply"]

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(None, kind)(*convert(args), **kwargs)

    function.apply = classmethod(apply)
    try:
        yield
    finally:
        function.apply = original
