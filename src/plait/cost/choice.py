"""One small table chooses the algorithm, from facts that are the same on every rank."""

from __future__ import annotations

from typing import NamedTuple

from plait.cost.tuning import ANY_SIZE, BULK_FROM_BYTES, KiB, MiB, Shape

# Above this many ranks, a message to each costs more than the rounds of a logarithmic algorithm.
_FEW_RANKS = 16


class Choice(NamedTuple):
    algorithm: str
    least: int
    most: int
    """It is the choice for blocks of `least` to `most` bytes."""


def _table(collective: str, shape: Shape, half: bool) -> dict[int, str]:
    """The algorithm for blocks of up to each number of bytes."""
    size = shape.size
    reads_fast = shape.shares_memory and shape.peer_memory and not shape.intel
    if collective == "allgather" and reads_fast and size <= _FEW_RANKS:
        return {(16 if size <= 2 else 6) * MiB: "direct", ANY_SIZE: "apart"}
    if size <= 2:
        if collective != "allreduce" or (shape.shares_memory and shape.intel):
            return {ANY_SIZE: "direct"}
        # In two rounds as much data travels, but each rank reduces only half of it.
        return {64 * KiB if shape.shares_memory else MiB: "direct", ANY_SIZE: "direct2"}
    # Only the direct algorithms round half precision once.
    if (shape.shares_memory and size <= _FEW_RANKS) or (half and shape.one_machine):
        by_size = {512 * KiB // size**2: "direct", ANY_SIZE: "direct2"}
        return by_size if collective in ("allreduce", "reduce") else {ANY_SIZE: "direct"}
    bulk = "direct" if shape.shares_memory else "ring"
    return {
        "allreduce": {32 * KiB: "doubling", size * 64 * KiB: "halving", ANY_SIZE: "ring"},
        "reduce": {256 * KiB: "tree", ANY_SIZE: "chain"},
        "scan": {256 * KiB: "doubling", ANY_SIZE: "chain"},
        "broadcast": {256 * KiB: "tree", ANY_SIZE: "direct" if shape.shares_memory else "chain"},
        "allgather": {8 * KiB: "bruck", ANY_SIZE: bulk},
        "gather": {KiB: "tree", ANY_SIZE: "direct"},
        "reduce_scatter": {8 * KiB: "halving", ANY_SIZE: bulk},
        "scatter": {KiB: "tree", ANY_SIZE: "direct"},
        "alltoall": {KiB: "bruck" if size > 8 else "direct", ANY_SIZE: "direct"},
        "barrier": {ANY_SIZE: "dissemination"},
    }[collective]


def choose(collective: str, shape: Shape, block_bytes: int, *, half: bool) -> Choice:
    least = 0
    for most, algorithm in _table(collective, shape, half).items():
        if block_bytes <= most:
            if block_bytes >= BULK_FROM_BYTES:
                return Choice(algorithm, max(least, BULK_FROM_BYTES), most)
            return Choice(algorithm, least, min(most, BULK_FROM_BYTES - 1))
        least = most + 1
    raise AssertionError("every table ends with ANY_SIZE")
