"""One small table chooses the algorithm, from facts that are the same on every rank."""

from __future__ import annotations

import sys
from typing import NamedTuple

KiB = 1 << 10
MiB = 1 << 20
ANY_SIZE = sys.maxsize

# Above this many ranks, a message to each costs more than the rounds of a logarithmic algorithm.
_FEW_RANKS = 16


class Shape(NamedTuple):
    """All that the choice knows of a group."""

    size: int
    shares_memory: bool
    one_machine: bool


class Choice(NamedTuple):
    algorithm: str
    least: int
    most: int
    """It is the choice for blocks of `least` to `most` bytes."""


class Tuning(NamedTuple):
    slice_bytes: int
    lend_from_bytes: int
    stream_from_bytes: int


def _table(collective: str, shape: Shape, half: bool) -> dict[int, str]:
    """The algorithm for blocks of up to each number of bytes."""
    size = shape.size
    # Only the direct algorithms round half precision once.
    if (shape.shares_memory and size <= _FEW_RANKS) or (half and shape.one_machine):
        in_two = {(32 * KiB if size == 2 else 16 * KiB // size): "direct", ANY_SIZE: "direct2"}
        return in_two if collective in ("allreduce", "reduce") else {ANY_SIZE: "direct"}
    if size <= 2:
        in_two = {ANY_SIZE: "direct"}
        return in_two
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
            return Choice(algorithm, least, most)
        least = most + 1
    raise AssertionError("every table ends with ANY_SIZE")


def tune(collective: str, shape: Shape, chunks: int, width: int) -> Tuning:
    """For a program with `chunks` in its larger buffer, and at most `width` in one message."""
    if shape.shares_memory:
        # All that a slice stages should stay in the second-level cache.
        slice_bytes = min(max(256 * KiB // chunks, 16 * KiB), 256 * KiB // width)
    else:
        slice_bytes = 256 * KiB // width
    return Tuning(max(slice_bytes // 64 * 64, 16), 64 * KiB, 8 * MiB)
