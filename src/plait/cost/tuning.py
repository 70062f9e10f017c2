"""How the engine moves a program's data: the length of a slice, and when a peer reads it in place.

Slices must be equal on all ranks, so they follow from the group and the call alone.
"""

import sys
from typing import NamedTuple

from plait.topology import Topology

KiB = 1 << 10
MiB = 1 << 20
ANY_SIZE = sys.maxsize

BULK_FROM_BYTES = 4 * MiB
"""A call with blocks this long is bound by memory, and is tuned apart."""

_POOL_BYTES = 2 * MiB  # as in native/transport/shm_layout.hpp
_ONE_WAY = ("broadcast", "gather", "scatter")


class Shape(NamedTuple):
    """All that the tuning knows of a group."""

    size: int
    shares_memory: bool
    one_machine: bool
    peer_memory: bool = True
    intel: bool = False
    """Whether the group is on one host, and that has an Intel processor."""

    @classmethod
    def of(cls, topology: Topology) -> "Shape":
        one_host = topology.host_count == 1
        return cls(topology.size, one_host and topology.shared_memory, one_host)


class Tuning(NamedTuple):
    slice_bytes: int
    lend_from_bytes: int
    cold_from_bytes: int
    lends_to_idle: bool


def tune(collective: str, algorithm: str, shape: Shape, width: int, *, bulk: bool) -> Tuning:
    """For a program with at most `width` chunks in one message."""
    cold_from_bytes = 4 * MiB
    if collective == "allreduce":  # it writes what it has just read, which is in the cache
        cold_from_bytes = ANY_SIZE
    elif (collective, algorithm) == ("allgather", "direct") and not shape.intel:
        # Its input is short, and leaves the cache room for more output.
        cold_from_bytes = 32 * MiB
    lend_from_bytes, lends_to_idle = ANY_SIZE, False
    message_bytes = 256 * KiB
    reads_in_place = algorithm == "apart" or (collective == "alltoall" and bulk)
    if shape.shares_memory and shape.peer_memory and reads_in_place:
        # Where lending turns out to be forbidden, the messages must still fit the pool.
        message_bytes = max(min(MiB, _POOL_BYTES // shape.size), 4 * KiB)
        lend_from_bytes = 16 * KiB
    elif shape.shares_memory:
        message_bytes = 128 * KiB if shape.intel and not bulk else message_bytes
        # A message to each rank must fit the staging pool at once.
        message_bytes = max(min(message_bytes, _POOL_BYTES // 2 // shape.size), 4 * KiB)
        if collective in _ONE_WAY and bulk:
            # Between dies, writing lines that a peer has only read is slow. A reader that would
            # wait for the staging then does better to fetch the next slice itself.
            lend_from_bytes, lends_to_idle = 16 * KiB, True
    elif shape.size == 2:  # no pipeline has to fill, and each frame costs system calls
        message_bytes = MiB
    slice_bytes = max(message_bytes // width // 64 * 64, 16)
    return Tuning(slice_bytes, lend_from_bytes, cold_from_bytes, lends_to_idle)
