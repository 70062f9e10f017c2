"""The process group on torch 2.13, whose dispatcher cannot call a backend in Python.

C++ calls this class's methods as Python does, and it stands in for the dispatcher where it can.
"""

from __future__ import annotations

import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from plait.errors import UsageError
from plait.torch.backend.backend import Backend
from plait.torch.backend.compiler import never_compiled
from plait.torch.backend.errors import for_torch
from plait.torch.backend.process_group import ProcessGroup, keep_state
from plait.torch.backend.work import Work, tensors_in


@never_compiled
class StandaloneGroup(ProcessGroup, dist.ProcessGroup):
    def __init__(self, backend: Backend, store: dist.Store, name: str) -> None:
        dist.ProcessGroup.__init__(self, backend.group.rank, backend.group.size)  # type: ignore[call-arg]
        state = keep_state(self, backend)
        state.serves_cpu = True
        state.allow_direct_calls(True)
        self._store = store
        self._name = name
        self._description = ""

    def _register_backend(self, device: torch.device, kind: Any, backend: Any) -> None:
        """Without a C++ backend, a call that bypasses Python raises. A fake one would be silent."""
        dist.ProcessGroup._register_backend(self, device, kind, None)

    def _dispatch(
        self, name: str, direct: Any, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if tensors and all(each.is_meta or isinstance(each, FakeTensor) for each in tensors):
            return Work(None, args[0], None)
        if torch.is_grad_enabled() and args and name != "send":
            for output in tensors_in(args[0]):
                if output.grad_fn is not None:
                    output.register_hook(lambda _: _warn_of_no_gradient(name))
        if (mode := _get_current_dispatch_mode()) is None:
            return direct(self.backend, *args, **kwargs)
        if not getattr(mode, "is_plaits", False):
            warnings.warn(
                f"{type(mode).__name__} does not see plait's collectives: that needs torch 2.14",
                stacklevel=1,
            )
        with _disable_current_modes():
            return direct(self.backend, *args, **kwargs)

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend

    def _start_coalescing(self, device: torch.device) -> None:
        self.backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.backend.end_coalescing()

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.backend.monitored_barrier(timeout, wait_all_ranks)

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise for_torch(UsageError("split_group needs torch 2.14 with plait; use new_group"))

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.backend.shutdown()

    def get_group_store(self) -> dist.Store:
        return self._store

    def name(self) -> str:
        return self.backend.given_name

    _get_backend_name = name

    # C++ looks these up by their C++ names.

    def getBackendName(self) -> str:
        """DDP's C++ would take a group named "gloo" to be of Gloo's class."""
        return "plait"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _warn_of_no_gradient(name: str) -> None:
    warnings.warn(
        f"c10d::{name}: an autograd kernel was not registered, but backward passes through it, so "
        "the gradient may be wrong. Use torch.distributed.nn.functional, or detach the tensor.",
        stacklevel=1,
    )


def register_group(register: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    """Torch lets plait's group take the place of a whole mixed group, and says nothing."""
    if isinstance(group, StandaloneGroup):
        config = kwargs["backend_config"]
        backends = dict(pair.split(":") for pair in config.split(","))
        if set(backends.values()) != {"plait"}:
            group.shutdown()
            message = (
                f'the backend "{config}" needs torch 2.14. On this release, make two groups, as in '
                'init_process_group("nccl") and then cpu_group = new_group(backend="plait")'
            )
            raise for_torch(UsageError(message))
        for device in backends:
            group._register_backend(torch.device(device), group.BackendType.CUSTOM, None)
    register(group, *args, **kwargs)
