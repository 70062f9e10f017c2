"""NumPy's dtypes as the engine knows them, and other libraries' as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from plait import _engine


@lru_cache(maxsize=256)
def engine_dtype(dtype: np.dtype[Any]) -> _engine.DType:
    ranges = _joined(sorted(_field_ranges(dtype, 0)))
    has_gaps = dtype.itemsize > 0 and ranges != [(0, dtype.itemsize)]
    return _engine.register_dtype(dtype, str(dtype), ranges or [(0, 0)] if has_gaps else [])


def named_dtype(name: str, item_bytes: int) -> np.dtype[Any]:
    """A type that NumPy and ml_dtypes both lack can still be moved."""
    if hasattr(np, name):
        return np.dtype(name)
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        known: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(known)
    return np.dtype([(name, f"V{item_bytes}")])


def _field_ranges(dtype: np.dtype[Any], start: int) -> Iterator[tuple[int, int]]:
    if dtype.fields is not None:
        for field, offset, *_ in dtype.fields.values():
            yield from _field_ranges(field, start + offset)
    elif dtype.base.fields is not None:
        for index in range(math.prod(dtype.shape)):
            yield from _field_ranges(dtype.base, start + index * dtype.base.itemsize)
    else:
        yield start, start + dtype.itemsize


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for begin, end in ranges:
        if joined and begin <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((begin, end))
    return joined
