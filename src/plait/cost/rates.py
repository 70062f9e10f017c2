"""Rates that depend on how much of the cache a call needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.schedule.collectives import Collective, collective_named
from plait.topology import Rate

Vector = np.ndarray[Any, np.dtype[np.float64]]


def blocks_held(collective: str | Collective, size: int) -> int:
    """In a rank's input and output together. Those of one block each are one array."""
    per_rank = len(collective_named(collective).per_rank)
    return per_rank * size + 2 - per_rank if per_rank else 1


def seconds_a_byte(rate: Rate, bytes_held: Vector) -> Vector:
    """It never falls as the arrays grow, so that no price does."""
    if not isinstance(rate, tuple):
        return np.full(len(bytes_held), 1 / rate)
    sizes, speeds = zip(*rate, strict=True)
    costs: Vector = np.interp(bytes_held, sizes, np.maximum.accumulate(1 / np.array(speeds)))
    return costs
