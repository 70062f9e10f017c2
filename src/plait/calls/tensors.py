"""PyTorch's CPU tensors as NumPy arrays. Whoever has a tensor has imported torch; plait need not.

`Tensor.numpy` would not do: it refuses bfloat16, and forbids the storage ever to be resized, which
FSDP relies on.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from plait import _engine
from plait.calls.dtypes import engine_dtype, named_dtype
from plait.errors import UsageError


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return named_dtype(str(dtype).removeprefix("torch."), dtype.itemsize)


@cache
def _admit_to_fast_path(tensor_type: type, dtype: Any) -> None:
    torch = sys.modules["torch"]
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # from torch 2.12
        storage_at = torch._C._construct_storage_from_data_pointer
        _engine.enable_pins(torch.UntypedStorage, storage_at, torch.device("cpu"))
    exchange_api = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    # A subclass may keep its data elsewhere.
    if exchange_api is not None and tensor_type in (torch.Tensor, torch.nn.Parameter):
        _engine.register_tensor(tensor_type, exchange_api, dtype, engine_dtype(_numpy_dtype(dtype)))


def as_array(tensor: Any, name: str, *, writable: bool) -> np.ndarray[Any, Any]:
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise UsageError(
            f"{name} is on the device {tensor.device}, and plait moves CPU memory only: copy it "
            "with .cpu(), or use a group of that device's own backend, such as NCCL"
        )
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise UsageError(f"{name} is a sparse, nested or quantized tensor; make it dense first")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise UsageError(f"{name} is a lazily conjugated view; call .resolve_conj() first")
        tensor = tensor.resolve_conj().resolve_neg()
    address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    # The storage is the owner, since a tensor can be pointed at another while the call runs.
    storage = tensor.untyped_storage()
    if count := tensor.numel():
        _check_memory(tensor, name, address, storage.nbytes())
    tensor_type: type = type(tensor)
    _admit_to_fast_path(tensor_type, tensor.dtype)
    array = _engine.array_at(address, _numpy_dtype(tensor.dtype), shape, strides, storage)
    # Torch has no read-only tensors, but makes tensors of read-only memory.
    if writable and count and not storage.resizable() and not _engine.is_writable(address):
        array.flags.writeable = False
    return array


def _check_memory(tensor: Any, name: str, address: int, storage_bytes: int) -> None:
    offset, item_bytes = tensor.storage_offset(), tensor.element_size()
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (needed := (offset + reach + 1) * item_bytes) > storage_bytes:
        raise UsageError(
            f"{name} has no memory of its own: it needs {needed} bytes of a storage that has been "
            f"freed or resized to {storage_bytes}"
        )
    if address in (0, offset * item_bytes):
        raise UsageError(
            f"{name} is a {type(tensor).__name__} with no memory of its own; "
            "for a DTensor, pass .to_local()"
        )
