"""How the engine moves a program's data: the length of a slice, and when a peer reads it in place.

Slices must be equal on all ranks, so they follow from the group and the call alone.
"""

import sys
from typing import NamedTuple

from plait.algorithms.algorithm import Traits
from plait.algorithms.multicast import ROOTS_AT_ONCE
from plait.algorithms.placement import members_of
from plait.topology import Topology

KiB = 1 << 10
MiB = 1 << 20
ANY_SIZE = sys.maxsize

BULK_FROM_BYTES = 4 * MiB
"""A call with blocks this long is bound by memory, and is tuned apart."""

_POOL_BYTES = 2 * MiB  # as in native/transport/shm_layout.hpp
_MAX_WRITE_BYTES = 64_000
_QUEUE_BYTES = 448 * KiB  # what a switch's queue for one port is assumed to hold


class Multicast(NamedTuple):
    hosts: tuple[int, ...]
    """A number for each rank. The first rank with each number listens."""
    window: int = 1024
    """The datagrams that the smallest receive buffer holds; none if multicast is not to be had."""
    payload_bytes: int = 1448


class Shape(NamedTuple):
    """All that the tuning knows of a group."""

    size: int
    shares_memory: bool
    one_machine: bool
    peer_memory: bool = True
    intel: bool = False
    """Whether the group is on one host, and that has an Intel processor."""
    per_host: int = 1
    """The most ranks that share memory."""
    multicast: Multicast | None = None
    early_zen: bool = False
    """As `intel`, for AMD's processors before Zen 3."""

    @classmethod
    def of(cls, topology: Topology, *, multicast: bool = False) -> "Shape":
        one_host = topology.host_count == 1
        return cls(
            topology.size,
            one_host and topology.shared_memory,
            one_host,
            per_host=most_per_host(topology),
            multicast=Multicast(topology.hosts) if multicast and not one_host else None,
        )


def most_per_host(topology: Topology) -> int:
    return max(map(len, members_of(topology.hosts))) if topology.shared_memory else 1


class Tuning(NamedTuple):
    slice_bytes: int
    lend_from_bytes: int
    cold_from_bytes: int


def tune(collective: str, traits: Traits, shape: Shape, width: int, *, bulk: bool) -> Tuning:
    """For a program with at most `width` chunks in one message."""
    cold_from_bytes = 4 * MiB if shape.intel else 8 * MiB
    if collective == "allreduce":  # it writes what it has just read, which is in the cache
        cold_from_bytes = ANY_SIZE
    elif collective.endswith("adasum") and not shape.intel:  # in place, but in several passes
        cold_from_bytes = 32 * MiB
    if traits.multicasts:
        return Tuning(tune_multicast(collective, shape)[0], ANY_SIZE, cold_from_bytes)
    lend_from_bytes = ANY_SIZE
    message_bytes = 256 * KiB
    stages_slowly = shape.intel or shape.early_zen
    reads_in_place = traits.reads_in_place or (collective == "alltoall" and bulk and stages_slowly)
    if shape.shares_memory and shape.peer_memory and reads_in_place:
        # Where lending turns out to be forbidden, the messages must still fit the pool.
        message_bytes = max(min(MiB, _POOL_BYTES // shape.size), 4 * KiB)
        lend_from_bytes = 16 * KiB
    elif shape.shares_memory:
        # A broadcast's only reader is idle until the first slice is there.
        if not bulk and (shape.intel or (collective == "broadcast" and shape.size == 2)):
            message_bytes = 128 * KiB
        # A message to each rank must fit the staging pool at once.
        message_bytes = max(min(message_bytes, _POOL_BYTES // 2 // shape.size), 4 * KiB)
    elif shape.size == 2:  # no pipeline has to fill, and each frame costs system calls
        message_bytes = MiB
    elif traits.streams != "few" and not shape.one_machine:
        # Streams that meet at one card should fit its queue. Rails take half of that, so that the
        # wire is not idle for long while a host works on a slice.
        streams = 2 * shape.per_host if traits.streams == "from a host" else shape.size - 1
        message_bytes = min(message_bytes, max(_QUEUE_BYTES // streams, 64 * KiB))
        message_bytes = max(min(message_bytes, _POOL_BYTES // 2 // shape.per_host), 4 * KiB)
    slice_bytes = max(message_bytes // width // 64 * 64, 16)
    return Tuning(slice_bytes, lend_from_bytes, cold_from_bytes)


def tune_multicast(collective: str, shape: Shape) -> tuple[int, int]:
    """The length of a slice, and how many may lack credit. The roots share a receiver's window."""
    terms = shape.multicast if shape.multicast and shape.multicast.window else Multicast(())
    queue = _QUEUE_BYTES // terms.payload_bytes
    if collective == "allgather":
        # A root sends a slice once it has the others' last, so the switch holds one of each.
        roots = ROOTS_AT_ONCE if shape.size > ROOTS_AT_ONCE else max(shape.size - 1, 1)
        datagrams = min(terms.window, 2 * queue) // roots
    else:
        datagrams = min(terms.window, queue)
    # A slice is one or two full writes to the socket, and a root may have two or more under way.
    write = _MAX_WRITE_BYTES // terms.payload_bytes
    per_slice = 2 * write if datagrams >= 6 * write else max(min(datagrams // 2, write), 1)
    return per_slice * terms.payload_bytes, max(datagrams // per_slice, 1)
