"""An accelerator for tests: its memory is the CPU's, and each stream is a slow thread.

As on a GPU, a copy only joins a stream's queue, so code that does not wait for it sees old data.
"""

import contextlib
import functools
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "standin"
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_memory = []
_current = threading.local()
watcher = types.SimpleNamespace(before_copy=lambda target, source: None)


class Stream:
    def __init__(self, device=None):
        self._thread = ThreadPoolExecutor(1)

    def queue(self, task, seconds=0.002):
        return self._thread.submit(lambda: (time.sleep(seconds), task()))

    def record_event(self):
        return types.SimpleNamespace(synchronize=self._thread.submit(int).result)

    def wait_stream(self, other):
        self._thread.submit(other.record_event().synchronize)

    def synchronize(self):
        self.record_event().synchronize()


class Module(_DummyBackendModule):
    Stream = Stream
    default_stream = staticmethod(functools.cache(Stream))

    def current_stream(self, device=None):
        return getattr(_current, "stream", None) or self.default_stream()

    @contextlib.contextmanager
    def stream(self, stream):
        outer, _current.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _current.stream = outer


module = Module()


def _set(tensor, address, nbytes, offset, shape, strides):
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, nbytes)
    setter = torch.ops.aten.set_.source_Storage_storage_offset
    return setter.redispatch(_CPU_KERNELS, tensor, storage, offset, shape, strides)


def peek(tensor):
    """A CPU tensor of the same memory, whatever the streams have yet to do."""
    if tensor.is_cpu:
        return tensor
    storage, empty = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _set(empty, storage.data_ptr(), storage.nbytes(), *layout)


def _empty_strided(shape, strides, dtype=None, **_):
    _memory.append(memory := torch.empty_strided(shape, strides, dtype=dtype))
    tensor = torch._C._acc.create_empty_tensor([0], memory.dtype)
    return _set(tensor, memory.data_ptr(), memory.untyped_storage().nbytes(), 0, shape, strides)


def _empty(shape, dtype=None, **_):
    return _empty_strided(shape, torch.empty(shape, device="meta").stride(), dtype)


def _copy(source, target, non_blocking=False):
    def copy():
        watcher.before_copy(target, source)
        with torch.inference_mode():
            peek(target).copy_(peek(source))

    assert not non_blocking or all(not t.is_cpu or t.is_a_pinned_one for t in (source, target))
    queued = module.current_stream().queue(copy)
    if not non_blocking and (source.is_cpu or target.is_cpu):
        queued.result()
    return target


def _pinned_like(tensor):
    made = torch.full(tensor.shape, 77, dtype=tensor.dtype)
    made.is_a_pinned_one = True
    return made


@functools.cache
def install():
    """For the rest of the process. Torch gives such a device no allocator of pinned memory."""
    from plait.torch.backend import devices

    devices.pinned_like = _pinned_like
    _setup_privateuseone_for_python_backend(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    kernels = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy}
    for name in ("as_strided", "view", "_reshape_alias"):
        kernels[name] = functools.partial(
            getattr(torch.ops.aten, name).default.redispatch, _CPU_KERNELS
        )
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    return library
