"""The commonest calls, handed from a process group straight to the engine's fast path.

The engine declines all but contiguous CPU tensors in a call like one that it has run before. So
nothing here checks or converts an argument: what is declined goes the general way, which defines
the behaviour.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from plait import _engine
from plait.calls.dispatch import KIND
from plait.errors import Error
from plait.runtime.group import Group
from plait.torch.backend import buffers, pieces, staging
from plait.torch.backend.backend import Backend, give_up
from plait.torch.backend.reductions import PLAIN_OPERATORS
from plait.torch.backend.work import FINISHED, Work

Method: TypeAlias = Callable[..., Any]

backends: dict[int, Backend] = {}
"""By the `id` of each process group whose calls need not pass the dispatcher."""

_DECLINED = object()
_ZERO = timedelta(0)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch.autograd._profiler_enabled
_unwritten = staging.unwritten
_operator = PLAIN_OPERATORS.get  # a `ReduceOp` hashes as its number, which is slow to read


def _attempt(collective: str) -> Method:
    attempt: Any = _engine.fast_path(KIND[collective], lambda *_, **__: _DECLINED)
    attempt.__set_name__(Group, collective)
    return attempt  # type: ignore[no-any-return]


_allreduce, _broadcast, _allgather, _reduce_scatter, _alltoall = map(
    _attempt, ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall")
)


def _shortcut(options_type: Any, arguments: int) -> Callable[[Method], Callable[[Method], Method]]:
    """`start` gets the group, the output, and torch's arguments. The result wraps a method."""

    def wrapper_of(start: Method) -> Callable[[Method], Method]:
        def wrap(general: Method) -> Method:
            def method(self: object, *args: Any, **kwargs: Any) -> Any:
                backend = backends.get(id(self))
                if (
                    backend is None
                    or kwargs
                    or len(args) != arguments
                    or type(args[-1]) is not options_type
                ):
                    return general(self, *args, **kwargs)
                out, options = args[0], args[-1]
                if arguments == 2 and type(out) is list and len(out) == 1:
                    x = out = out[0]
                else:
                    x = args[1]
                if (
                    type(out) is not Tensor
                    or out.requires_grad
                    or (x is not out and (type(x) is not Tensor or x.requires_grad))
                    or _unwritten
                    or backend.futures.of_hooks
                    or backend.coalesced is not None
                    or (backend.has_accelerator and pieces.may_cut(out, x))
                    or _dispatch_modes()
                    or _is_profiling()
                    or options.timeout > _ZERO
                ):
                    return general(self, *args)
                detach = options.asyncOp
                try:
                    pending = start(backend.group, out, x, args, detach)
                except Error as error:
                    give_up(error)
                if pending is _DECLINED:
                    return general(self, *args)
                return Work(pending, out, backend.futures) if detach else FINISHED

            return method

        return wrap

    return wrapper_of


@_shortcut(c10d.AllreduceOptions, 2)
def allreduce(group: Group, _out: Tensor, x: Tensor, args: Any, detach: bool) -> Any:
    return _allreduce(group, x, op=_operator(hash(args[1].reduceOp)), async_op=detach)


@_shortcut(c10d.BroadcastOptions, 2)
def broadcast(group: Group, _out: Tensor, x: Tensor, args: Any, detach: bool) -> Any:
    return _broadcast(group, x, root=args[1].rootRank, async_op=detach)


@_shortcut(c10d.AllgatherOptions, 3)
def all_gather_single(group: Group, out: Tensor, x: Tensor, _args: Any, detach: bool) -> Any:
    buffers.watch_fsdp()
    return _allgather(group, x, out=out, async_op=detach)


# An input of three axes may be stacked: see `shapes.concatenated`.


@_shortcut(c10d.ReduceScatterOptions, 3)
def reduce_scatter_single(group: Group, out: Tensor, x: Tensor, args: Any, detach: bool) -> Any:
    if x.ndim >= 3:
        return _DECLINED
    return _reduce_scatter(group, x, op=_operator(hash(args[2].reduceOp)), out=out, async_op=detach)


@_shortcut(c10d.AllToAllOptions, 5)
def all_to_all_single(group: Group, out: Tensor, x: Tensor, args: Any, detach: bool) -> Any:
    if len(args[2]) or len(args[3]) or x.ndim >= 3:
        return _DECLINED
    return _alltoall(group, x, out=out, async_op=detach)
