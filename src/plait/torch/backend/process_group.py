"""The process group that Python calls. It goes through torch's dispatcher only where it must."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensor

from plait import _engine
from plait.runtime.group import Group
from plait.torch.backend import backend as backends
from plait.torch.backend import shortcuts
from plait.torch.backend.backend import Backend
from plait.torch.backend.compiler import never_compiled
from plait.torch.backend.work import tensors_in

if TYPE_CHECKING:
    _Base = dist.ProcessGroup
else:
    _Base = object

KIND = dist.ProcessGroup.BackendType.UNDEFINED
"""C++ casts a backend of Gloo's kind to Gloo's class, and takes two "custom" ones for the same."""

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch.autograd._profiler_enabled


class State:
    """What a process group has of plait's."""

    def __init__(self, group: dist.ProcessGroup, backend: Backend) -> None:
        self._key = id(group)
        self.backend = backend
        self.serves_cpu = False
        """In a mixed group, another backend may have the CPU."""
        self.flight_recorder: Any = None

    def allow_direct_calls(self, are_allowed: bool) -> None:
        """They are if plait serves the CPU, and no hook or wrapper of torch's must see them."""
        if are_allowed:
            shortcuts.backends[self._key] = self.backend
        else:
            shortcuts.backends.pop(self._key, None)

    def forget(self) -> None:
        self.allow_direct_calls(False)
        del states[self._key]


states: dict[int, State] = {}
"""By the group's `id`. A group that torch made has no room for attributes."""


def wants_flight_recorder() -> bool:
    """It needs the dispatcher and a stack trace, which take ten times as long as a small call."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return size not in (None, "", "0")


def _is_plain(tensor: Tensor) -> bool:
    """Whether the dispatcher would only pass it on to the CPU's backend."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _holds_cpu_data(tensor: Tensor) -> bool:
    return tensor.is_cpu and not isinstance(tensor, FakeTensor)


def _routed(name: str) -> Callable[..., Any]:
    direct = getattr(Backend, name)

    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        backend = shortcuts.backends.get(id(self))
        tensors = tensors_in([args, [*kwargs.values()]] if kwargs else args)
        if (
            backend is not None
            and not _dispatch_modes()
            and not _is_profiling()
            and all(map(_is_plain, tensors))
        ):
            return direct(backend, *args, **kwargs)
        return self._dispatch(name, direct, tensors, args, kwargs)

    method.__name__ = name
    return method


@never_compiled
class ProcessGroup(_Base):
    """It comes before torch's class, in `Adopted` and in `StandaloneGroup`."""

    __slots__ = ()

    allreduce = shortcuts.allreduce(_routed("allreduce"))
    allreduce_coalesced = _routed("allreduce_coalesced")
    reduce = _routed("reduce")
    broadcast = shortcuts.broadcast(_routed("broadcast"))
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    all_gather_single = shortcuts.all_gather_single(_routed("all_gather_single"))
    all_gather_single_coalesced = _routed("all_gather_single_coalesced")
    gather = _routed("gather")
    scatter = _routed("scatter")
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = shortcuts.reduce_scatter_single(_routed("reduce_scatter_single"))
    reduce_scatter_single_coalesced = _routed("reduce_scatter_single_coalesced")
    alltoall = _routed("alltoall")
    all_to_all_single = shortcuts.all_to_all_single(_routed("all_to_all_single"))
    send = _routed("send")
    recv = _routed("recv")
    recv_anysource = _routed("recv_anysource")

    # Torch's other names for those.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    _barrier = _routed("barrier")

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        """With no tensor, the options' device says which backend of a mixed group is meant."""
        device = getattr(kwargs.get("opts", args[0] if args else None), "device", None)
        if device is not None and device.type == "cpu":
            return self._barrier(*args, **kwargs)
        return self._dispatch("barrier", Backend.barrier, [], args, kwargs)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        """Torch does not pass this one on to a backend in Python."""
        backend = states[id(self)].backend
        serving = None if input.is_meta else self._get_backend(input.device)
        if getattr(serving, "wrapped_pg", serving) is not backend:
            return super().gather_single(output, input, opts)  # type: ignore[misc]
        return backend.gather_single(output, input, opts or c10d.GatherOptions())

    gather_into_tensor = gather_single

    def _dispatch(
        self, name: str, direct: Any, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Torch hides a Python work in one that can only be waited for, so this returns plait's."""
        outer, works = backends.thread.works, []  # type: ignore[var-annotated]
        backends.thread.works = works
        before = self.group._communicator.collectives
        try:
            hidden = getattr(dist.ProcessGroup, name)(self, *args, **kwargs)
        except BaseException as error:
            is_plaits = tensors and self.is_plait and all(map(_holds_cpu_data, tensors))
            if is_plaits and not works and self.group._communicator.collectives == before:
                if isinstance(error, NotImplementedError | TypeError) and not _dispatch_modes():
                    # A kind of tensor that torch does not pass on. plait's error says what to do.
                    return direct(self.backend, *args, **kwargs)
                if name not in ("send", "recv", "recv_anysource"):
                    self.group._refuse_unless_started(before, name, error)
            raise
        finally:
            backends.thread.works = outer
        return works[0] if len(works) == 1 else hidden

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._dispatch("_end_coalescing", None, [], [device], {})

    @property
    def is_plait(self) -> bool:
        """Whether plait serves its CPU tensors. The patches, which cannot import this, ask it."""
        return states[id(self)].serves_cpu

    @property
    def backend(self) -> Backend:
        return states[id(self)].backend

    @property
    def group(self) -> Group:
        return self.backend.group

    def _register_backend(self, device: torch.device, kind: Any, backend: Any) -> None:
        state = states[id(self)]
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper round it.
        is_plaits = getattr(backend, "wrapped_pg", backend) is state.backend
        super()._register_backend(device, KIND if is_plaits else kind, backend)
        if is_plaits and super().name() == kind.name.lower():
            self._set_default_backend(KIND)
        if device.type == "cpu":
            state.serves_cpu = is_plaits
            state.allow_direct_calls(backend is state.backend)

    def _get_sequence_number_for_group(self) -> int:
        if self.is_plait:
            return self.backend._get_sequence_number_for_group()
        return super()._get_sequence_number_for_group()  # type: ignore[misc, no-any-return]

    def _set_group_name(self, name: Any) -> None:
        super()._set_group_name(name)
        _start_flight_recorder(self)

    def shutdown(self) -> None:
        state = states[id(self)]
        if state.flight_recorder is not None:  # it holds the group
            state.flight_recorder.remove()
            state.flight_recorder = None
        super().shutdown()

    def register_pre_hook(self, hook_id: int, hook: Any) -> None:
        states[id(self)].allow_direct_calls(False)
        super().register_pre_hook(hook_id, hook)  # type: ignore[misc]

    def register_post_hook(self, hook_id: int, hook: Any) -> None:
        states[id(self)].allow_direct_calls(False)
        super().register_post_hook(hook_id, hook)  # type: ignore[misc]

    def name(self) -> str:
        """Torch names a group after the kind of its default backend."""
        kind: str = super().name()
        return self.backend.given_name if kind == KIND.name.lower() else kind

    _get_backend_name = name

    def split_group(self, ranks: list[int], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        made = super().split_group(ranks, *args, **kwargs)
        if made is not None and self.rank() not in ranks:
            return made.shutdown()
        return made if made is None else adopt_finished(made)


Adopted = _engine.subclass_of_same_layout(ProcessGroup, dist.ProcessGroup)
"""From torch 2.14, the group that torch has made takes this class."""


def _start_flight_recorder(group: dist.ProcessGroup) -> None:
    state, hook = states[id(group)], getattr(c10d, "FlightRecorderHook", None)
    if hook is not None and wants_flight_recorder() and state.flight_recorder is None:
        state.flight_recorder = hook.attach(group)


def keep_state(group: dist.ProcessGroup, backend: Backend) -> State:
    state = states[id(group)] = State(group, backend)
    weakref.finalize(group, state.forget).atexit = False
    return state


def adopt(group: dist.ProcessGroup, backend: Backend) -> None:
    """Give a group that torch has made the methods above. Callers in C++ see no change."""
    keep_state(group, backend)
    group.__class__ = Adopted


def adopt_finished(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """For a group that has its backends already, which may all be others'."""
    for device in group._device_types:
        if isinstance(backend := group._get_backend(device), Backend):
            if id(group) not in states:
                adopt(group, backend)
            group._register_backend(device, group.BackendType.GLOO, backend)  # as torch takes it
    if isinstance(group, ProcessGroup):
        _start_flight_recorder(group)
    return group
