"""Tensors on a GPU or another accelerator, which travel as copies in pinned memory.

The copies run on two streams of plait's, one each way. A call starts once its input has left the
device, and so keeps its place among the group's calls. It is done once its result is there, and so
whatever any stream does afterwards sees it.

It is tested on a stand-in device, whose streams are slow threads.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.errors import UsageError
from plait.torch.backend.staging import Staged
from plait.torch.backend.work import tensors_in


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


@functools.cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    module = torch.get_device_module(device)
    return module.Stream(device), module.Stream(device)


os.register_at_fork(after_in_child=_streams.cache_clear)


class HostCopies:
    """The copies of one call's tensors. Making it only queues the download."""

    def __init__(self, inputs: object, outputs: object) -> None:
        """Each is a tensor, or lists of them. One tensor may be in both."""
        read, self._written = _on_devices(inputs), _on_devices(outputs)
        self._copies: dict[int, Tensor] = {}
        self._downloads = []
        with torch.inference_mode():
            self._copies = {id(each): pinned_like(each) for each in (*read, *self._written)}
            for device in {each.device for each in (*read, *self._written)}:
                module, (stream, _) = torch.get_device_module(device), _streams(device)
                stream.wait_stream(module.current_stream(device))
                with module.stream(stream):
                    for tensor in (each for each in read if each.device == device):
                        self._copies[id(tensor)].copy_(tensor, non_blocking=True)
                self._downloads.append(stream.record_event())
        self._read = read  # until the download is over

    def run(self, start: Callable[..., Any], data: Sequence[Any], detach: bool) -> Any:
        """Call `start` with `data`, in which each tensor of a device gives way to its copy."""
        for download in self._downloads:
            download.synchronize()
        request = start(*map(self._on_host, data))
        if not self._written:
            return request
        if detach and request is not None:
            return Staged(request, self._upload)
        return self._upload()

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._on_host(item) for item in value]
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        return self._copies[id(value)]

    def _upload(self) -> None:
        for device in {each.device for each in self._written}:
            _, stream = _streams(device)
            with torch.get_device_module(device).stream(stream), torch.inference_mode():
                for tensor in (each for each in self._written if each.device == device):
                    tensor.data.copy_(self._copies[id(tensor)], non_blocking=True)
            stream.synchronize()


def _on_devices(value: object) -> list[Tensor]:
    tensors = [tensor for tensor in tensors_in(value) if not tensor.is_cpu]
    for tensor in tensors:
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise UsageError(f"cannot send a tensor of {tensor.layout} on {tensor.device}")
    return tensors
