"""How the engine moves a program's data: the length of a slice, and when a peer reads it in place.

Slices must be equal on all ranks, so they follow from the group and the call alone.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

KiB = 1 << 10
MiB = 1 << 20
ANY_SIZE = sys.maxsize

BULK_FROM_BYTES = 4 * MiB
"""A call with blocks this long is bound by memory, and is tuned apart."""

_ONE_WAY = ("broadcast", "gather", "scatter")


class Shape(NamedTuple):
    """All that the choice and the tuning know of a group."""

    size: int
    shares_memory: bool
    one_machine: bool
    peer_memory: bool = True


class Tuning(NamedTuple):
    slice_bytes: int
    lend_from_bytes: int
    cold_from_bytes: int


def tune(collective: str, shape: Shape, width: int, *, bulk: bool, intel: bool) -> Tuning:
    """For a program with at most `width` chunks in one message."""
    # An allreduce writes what it has just read, which is in the cache however long the array.
    cold_from_bytes = ANY_SIZE if collective == "allreduce" else 4 * MiB
    lend_from_bytes = ANY_SIZE
    message_bytes = 256 * KiB
    if shape.shares_memory and shape.peer_memory and collective == "alltoall" and bulk:
        # Each byte has one reader, so staging would be a second copy that nobody shares.
        message_bytes, lend_from_bytes = MiB, 64 * KiB
    elif shape.shares_memory:
        # A message to each rank must fit the staging pool at once.
        message_bytes = max(min(message_bytes if bulk else 128 * KiB, MiB // shape.size), 16 * KiB)
        # Between the dies of other processors, writing lines that a peer has only read is slow.
        if collective in _ONE_WAY and not intel:
            lend_from_bytes = 32 * KiB
    return Tuning(max(message_bytes // width // 64 * 64, 16), lend_from_bytes, cold_from_bytes)
