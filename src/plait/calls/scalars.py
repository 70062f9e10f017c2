"""Python's and NumPy's scalars, which travel as arrays without axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.errors import UsageError

_MAX_INT64 = (1 << 63) - 1
_TYPES = (int, float, complex, np.generic)


def is_scalar(value: object) -> bool:
    return isinstance(value, _TYPES)


def held(value: Any, op: object = None, ranks: int = 1) -> np.ndarray[Any, Any]:
    """A new array. Python's integers never wrap around, so one is refused if its result might."""
    if not isinstance(value, int):
        return np.array(value)
    if op == "avg":
        return np.array(value, np.float64)
    if isinstance(value, bool) and op not in ("sum", "prod"):
        return np.array(value)
    if not -_MAX_INT64 - 1 <= value <= _MAX_INT64 or (
        (op == "sum" and abs(value) * ranks > _MAX_INT64)
        or (op == "prod" and abs(value) ** min(ranks, 64) > _MAX_INT64)
    ):
        what = f"its {op} over {ranks} ranks might" if op in ("sum", "prod") else "it does"
        raise UsageError(
            f"x is an integer of {value.bit_length()} bits, and {what} not fit int64; "
            "use allgather_object, or a NumPy integer, which wraps around"
        )
    return np.array(value, np.int64)


def like(model: object, array: np.ndarray[Any, Any]) -> Any:
    """The array's one element, as NumPy's scalar or Python's, whichever `model` is."""
    return array[()] if isinstance(model, np.generic) else array.item()
