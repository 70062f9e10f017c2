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
from plait.errors import UsageError


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        known: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(known)
    if hasattr(np, name):
        return np.dtype(name)
    return np.dtype([(name, f"V{dtype.itemsize}")])


@cache
def _admit_to_fast_path(tensor_type: type, dtype: Any) -> None:
    torch = sys.modules["torch"]
    if tensor_type in (torch.Tensor, torch.nn.Parameter):  # a subclass may keep its data elsewhere
        known = _numpy_dtype(dtype)
        _engine.register_tensor(tensor_type, dtype, _engine.register_dtype(known, str(known)))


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
    address = tensor.data_ptr()
    if address == 0 and tensor.numel():
        raise UsageError(
            f"{name} is a {type(tensor).__name__} with no memory of its own; "
            "for a DTensor, pass .to_local()"
        )
    tensor_type: type = type(tensor)
    _admit_to_fast_path(tensor_type, tensor.dtype)
    # The storage is the owner, since a tensor can be pointed at another while the call runs.
    owner = tensor.untyped_storage()
    return _engine.array_at(
        address, _numpy_dtype(tensor.dtype), tensor.shape, tensor.stride(), owner
    )
