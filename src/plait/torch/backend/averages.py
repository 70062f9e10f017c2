"""The average of integers, truncated towards zero. It is exact, even where their sum overflows.

Each rank turns its values into int64 terms, the ranks add those, and `from_sums` divides.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.calls.operands import Array


def _terms_per_value(dtype: np.dtype[Any]) -> int:
    return 2 if dtype.itemsize == 8 else 1


def to_terms(values: Array, ranks: int) -> Array:
    """A row for each of the flat `values`: itself, or for 64 bits its quotient and remainder."""
    if _terms_per_value(values.dtype) == 1:
        return values.astype(np.int64)[:, None]
    return np.stack(np.divmod(values, values.dtype.type(ranks)), axis=1).view(np.int64)


def from_sums(sums: Array, ranks: int, dtype: np.dtype[Any]) -> Array:
    floor, remainder = np.divmod(sums[:, -1], ranks)
    if _terms_per_value(dtype) == 2:
        floor += sums[:, 0]  # that sum may have wrapped round, but the average fits
    if dtype.kind == "i":
        floor += (floor < 0) & (remainder != 0)
    average: Array = floor.astype(dtype)
    return average
