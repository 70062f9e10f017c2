"""Rates that depend on how much of the cache a call needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.topology import Rate

Vector = np.ndarray[Any, np.dtype[np.float64]]


def seconds_a_byte(rate: Rate, bytes_held: Vector) -> Vector:
    """It never falls as the arrays grow, so that no price does."""
    if not isinstance(rate, tuple):
        return np.full(len(bytes_held), 1 / rate)
    sizes, speeds = zip(*rate, strict=True)
    costs: Vector = np.interp(bytes_held, sizes, np.maximum.accumulate(1 / np.array(speeds)))
    return costs
