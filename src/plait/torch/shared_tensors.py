"""Tensors in the memory of shared arrays."""

from collections.abc import Sequence

import torch

from plait.calls.operands import Array
from plait.errors import UsageError
from plait.runtime import shared_arrays


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, requires_grad: bool = False
) -> torch.Tensor:
    """As `torch.empty`, in memory that the ranks of this host can map. It cannot be resized."""
    try:
        model = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"cannot make a tensor of the size {size!r}: {error}") from None
    memory = shared_arrays.empty(model.nbytes, "uint8")
    return tensor_in(memory, model.shape, model.dtype).requires_grad_(requires_grad)


def tensor_in(memory: Array, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Unlike a view, it is a leaf with no base."""
    storage = torch.from_numpy(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload, no-any-return]
