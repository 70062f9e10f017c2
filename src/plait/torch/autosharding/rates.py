"""How fast this rank computes, while the others do too."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
import torch

from plait.runtime.group import Group
from plait.sharding import Layout, reshard
from plait.sharding.graph import Rates

_SIDE, _ELEMENTS = 512, 1 << 21


def measure_rates(group: Group, dtype: torch.dtype) -> Rates:
    """The slowest rank's. All ranks call it."""

    def seconds(action: Callable[[], object]) -> float:
        action()
        group.barrier()
        times = []
        for _ in range(7):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
        return float(group.allreduce(np.array([np.median(times)]), op="max")[0])

    matrix, vector = torch.ones(_SIDE, _SIDE, dtype=dtype), torch.ones(_ELEMENTS, dtype=dtype)
    terms, whole = Layout(group.size, "P"), Layout(group.size, "R")
    return Rates(
        2 * _SIDE**3 / seconds(lambda: matrix @ matrix),
        2 * vector.nbytes / seconds(lambda: vector + 1),
        seconds(lambda: reshard(group, vector[:1], (1,), terms, whole)),
    )
