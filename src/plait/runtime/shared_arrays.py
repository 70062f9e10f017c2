"""Arrays that the ranks of a host read and write directly, so that calls on them stage nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from plait import _engine
from plait.calls.operands import Operand
from plait.errors import UsageError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numpy.typing import ArrayLike, DTypeLike, NDArray

Order = Literal["C", "F"]


def empty(shape: int | Sequence[int], dtype: DTypeLike = float, order: Order = "C") -> NDArray[Any]:
    """As `numpy.empty`, in memory that the ranks of this host can map. It needs no group.

    `dtype` may be "bfloat16". The ranks of a host can map all of each other's shared arrays, so
    they must trust each other. `fork` copies these arrays, and `subprocess` does not.
    """
    return _allocate(np.empty, shape, dtype, order)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = float, order: Order = "C") -> NDArray[Any]:
    """As `numpy.zeros`, in memory that the ranks of this host can map."""
    return _allocate(np.zeros, shape, dtype, order)


def array(existing: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Return a C-ordered copy of an array, a CPU tensor or nested lists, as `empty` allocates."""
    if isinstance(existing, list | tuple | int | float | complex):
        wanted = _dtype(dtype) if dtype is not None else None
        try:
            source = np.asarray(existing, wanted)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"cannot make an array of that: {error}") from None
    else:
        source = Operand(existing, "existing", writable=False).arrays[0]
    made = empty(source.shape, source.dtype if dtype is None else dtype)
    np.copyto(made, source, casting="unsafe")
    return made


def _dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_")):
        import ml_dtypes  # noqa: F401 (it teaches NumPy these names)
    try:
        return np.dtype(dtype)
    except TypeError as error:
        raise UsageError(f"dtype={dtype!r} is not valid: {error}") from None


def _allocate(
    make: Callable[..., NDArray[Any]], shape: Any, dtype: Any, order: Any
) -> NDArray[Any]:
    if (dtype := _dtype(dtype)).hasobject:
        raise UsageError(f"dtype {dtype} holds Python objects, which other ranks cannot read")
    try:
        return _engine.make_shared(lambda: make(shape, dtype, order))
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make an array of the shape {shape!r}: {error}") from None
