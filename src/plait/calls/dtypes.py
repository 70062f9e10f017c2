"""NumPy's dtypes as the engine knows them, and other libraries' as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from plait import _engine
from plait.errors import UsageError

_PLACED = {
    np.dtype(kind): np.dtype([("value", kind), ("place", np.int64), *padding])
    for kind, padding in (
        (np.int64, []),
        (np.uint64, []),
        (np.float64, []),
        (np.longdouble, [("padding", np.int64)]),
    )
}
_PLACED_NAMES = {pair: f"{value} with place" for value, pair in _PLACED.items()}


@lru_cache(maxsize=256)
def engine_dtype(dtype: np.dtype[Any]) -> _engine.DType:
    ranges = _joined(sorted(_field_ranges(dtype, 0)))
    has_gaps = dtype.itemsize > 0 and ranges != [(0, dtype.itemsize)]
    name = _PLACED_NAMES.get(dtype) or str(dtype)
    return _engine.register_dtype(dtype, name, ranges or [(0, 0)] if has_gaps else [])


def placed(value: np.dtype[Any], op: str) -> np.dtype[Any]:
    """The kernels' pair of a value, which it holds exactly, and its place."""
    for wide, pair in _PLACED.items():
        if np.can_cast(value, wide):
            return pair
    raise UsageError(f"op {op!r} is not defined for dtype {value}: it needs real numbers")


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
