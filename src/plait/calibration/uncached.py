"""What it costs to move arrays that are in no cache, in one piece and by rows."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from plait.calibration.memory import SIZES
from plait.runtime.group import Group
from plait.sharding import Layout, Plan, plan, reshard
from plait.topology import Topology

_ROWS, _BYTES_A_ROW = 1536, 6 << 10
_MOVES = [
    (rows, *move)
    for rows in (_ROWS // 16, _ROWS)
    for move in (("S0", "R"), ("P", "S0"), ("S0", "S1"), ("S1", "S0"))
]


class Move(NamedTuple):
    plan: Plan
    seconds: float

    def error_on(self, topology: Topology) -> float:
        return math.log(self.plan.price(topology, "direct").seconds / self.seconds)


class Probes:
    """Reshardings within pairs of a host's ranks, so that the work of a rank is the same in any."""

    def __init__(self, mates: Group) -> None:
        self._mates, pairs = mates, mates.size // 2
        self._evicting = np.ones(SIZES[-1] // 4 // pairs, "f4")
        columns = 2 * _BYTES_A_ROW // 4
        self._plans = [
            plan((rows * pairs, columns), "f4", *(Layout((pairs, 2), f"S0,{x}") for x in move))
            for rows, *move in _MOVES
        ]
        self._input, self._output = np.ones((2, _ROWS * columns), "f4")

    def timed(self) -> list[Move]:
        return [Move(each, self._seconds(each)) for each in self._plans]

    def _seconds(self, move: Plan) -> float:
        mates, parts = self._mates, []
        for layout, memory in (move.src, self._input), (move.dst, self._output):
            shape = layout.box(move.shape, mates.rank)[1] if mates.rank < move.size else (0,)
            parts.append(memory[: math.prod(shape)].reshape(shape))
        self._evicting += 1
        mates.barrier()
        start = time.perf_counter()
        reshard(mates, parts[0], move.shape, move.src, move.dst, out=parts[1], method="direct")
        return float(mates.allreduce(time.perf_counter() - start, op="max"))
