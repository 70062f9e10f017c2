"""Tensors in the memory of shared arrays."""

from collections.abc import Sequence

import torch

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
    memory = torch.from_numpy(shared_arrays.empty(model.nbytes, "uint8"))
    # Unlike a view, such a tensor is a leaf with no base.
    tensor = torch.empty(0, dtype=model.dtype, device="cpu")
    tensor.set_(memory.untyped_storage(), 0, model.shape, model.stride())
    return tensor.requires_grad_(requires_grad)
