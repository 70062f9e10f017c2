"""Time limits as users give them."""

import math
from typing import Any


def seconds(value: Any) -> float:
    """Read a time limit: a positive number, its text, or a timedelta."""
    try:
        number = float(value.total_seconds() if hasattr(value, "total_seconds") else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not number > 0:
        raise ValueError("a positive number of seconds")
    return number
