"""How the engine moves a program's data: the length of a slice, and when a copy is skipped.

Slices must be equal on all ranks, so they follow from the call and from what the ranks agreed on.
"""

import math
import sys
from typing import NamedTuple

from plait.algorithms.algorithm import Traits
from plait.algorithms.multicast import ROOTS_AT_ONCE
from plait.algorithms.placement import members_of
from plait.schedule.pipeline import Pipeline
from plait.topology import Topology

KiB = 1 << 10
MiB = 1 << 20
ANY_SIZE = sys.maxsize

BULK_FROM_BYTES = 4 * MiB
"""A call with blocks this long is bound by memory, and is tuned apart."""

_POOL_BYTES = 2 * MiB  # as in native/transport/shm/layout.hpp
_MAX_WRITE_BYTES = 64_000
_QUEUE_BYTES = 448 * KiB  # what a switch's queue for one port is assumed to hold
_WINDOW_BYTES = 128 * MiB  # what a rank may have to hold for the slices that are under way
_LEAST_WINDOW = 4


class Multicast(NamedTuple):
    hosts: tuple[int, ...]
    """A number for each rank. The first rank with each number listens."""
    window: int = 1024
    """The datagrams that the smallest receive buffer holds; none if multicast is not to be had."""
    payload_bytes: int = 1448


class Cpu(NamedTuple):
    """What a measurement of the machine tells the tuning. The defaults suit any host.

    Prices know nothing of it, so that it cannot change the algorithm, and with that a sum's bits.
    """

    uncached_from_bytes: int = 16 * MiB
    """A buffer this long is taken to be in no cache. Ranks may differ in this alone."""
    cached_message_bytes: int = 256 * KiB
    """In shared memory, for buffers that fit a cache."""
    stages_slowly: bool = False
    """Whether a long alltoall is better read from the peer's memory."""
    stages_cached_slowly: bool = False
    """The same for one that fits a cache, and for such an allgather of two ranks."""


GENERIC_CPU = Cpu()


class Platform(NamedTuple):
    """All that the tuning knows of a group. It is equal on all ranks."""

    size: int
    shares_memory: bool
    """Whether all messages go through shared memory."""
    one_machine: bool
    peer_memory: bool
    per_host: int
    """The most ranks that share memory."""
    multicast: Multicast | None

    @classmethod
    def of(
        cls,
        topology: Topology,
        *,
        one_host: bool | None = None,
        shared_memory: bool | None = None,
        peer_memory: bool = True,
        multicast: bool = False,
    ) -> "Platform":
        """`one_host` and `shared_memory` default to what the topology says."""
        one_host = topology.host_count == 1 if one_host is None else one_host
        shared_memory = topology.shared_memory if shared_memory is None else shared_memory
        # Without shared memory, no rank can receive datagrams for its neighbours.
        listeners = topology.hosts if shared_memory else tuple(range(topology.size))
        return cls(
            size=topology.size,
            shares_memory=one_host and shared_memory,
            one_machine=one_host,
            peer_memory=peer_memory,
            per_host=max(map(len, members_of(topology.hosts))) if topology.shared_memory else 1,
            multicast=Multicast(listeners) if multicast and max(listeners) else None,
        )


class Tuning(NamedTuple):
    slice_bytes: int
    zero_copy_from_bytes: int
    """From this size, a peer reads a message straight from the sender's buffer."""
    non_temporal_from_bytes: int
    """From this size, stores bypass the cache."""
    shared_from_bytes: int = ANY_SIZE
    """From this size, a peer reads a message that lies in a shared array there."""
    window: int = 1
    """The slices that a rank may have under way."""


def _shared_from_bytes(collective: str) -> int:
    """Below this, a copy costs the sender less than waiting until the message has been read."""
    if collective == "allreduce":  # it goes on to overwrite lines that the peer's cache then holds
        return 128 * KiB
    return 8 * KiB if collective in ("broadcast", "scatter") else 32 * KiB


def tune(
    collective: str,
    traits: Traits,
    platform: Platform,
    width: int,
    *,
    bulk: bool,
    cpu: Cpu = GENERIC_CPU,
    pipeline: Pipeline | None = None,
) -> Tuning:
    """For a program with at most `width` chunks in one message."""
    non_temporal_from_bytes = cpu.uncached_from_bytes
    if collective == "allreduce":  # it writes what it has just read, which is in the cache
        non_temporal_from_bytes = ANY_SIZE
    elif collective.endswith("adasum"):  # its dot products are rounded slice by slice
        cpu = GENERIC_CPU
        non_temporal_from_bytes *= 2  # in place, but in several passes
    if traits.multicasts:
        return Tuning(tune_multicast(collective, platform)[0], ANY_SIZE, non_temporal_from_bytes)
    zero_copy_from_bytes = ANY_SIZE
    message_bytes = 256 * KiB
    if bulk:
        stages_slowly = collective == "alltoall" and cpu.stages_slowly
    else:
        has_one_reader = collective == "alltoall" or (collective, platform.size) == ("allgather", 2)
        stages_slowly = has_one_reader and cpu.stages_cached_slowly
    reads_in_place = traits.reads_in_place or stages_slowly
    if platform.shares_memory and platform.peer_memory and reads_in_place:
        # If the kernel forbids zero-copy reads, messages are staged, so they must fit the pool.
        message_bytes = max(min(MiB, _POOL_BYTES // platform.size), 4 * KiB)
        zero_copy_from_bytes = 16 * KiB if traits.reads_in_place else 128 * KiB
    elif platform.shares_memory:
        if not bulk:
            # A broadcast's only reader is idle until the first slice is there.
            is_one_to_one = collective == "broadcast" and platform.size == 2
            message_bytes = 128 * KiB if is_one_to_one else cpu.cached_message_bytes
        # A message to each rank must fit the staging pool at once.
        message_bytes = max(min(message_bytes, _POOL_BYTES // 2 // platform.size), 4 * KiB)
    elif platform.size == 2:  # no pipeline has to fill, and each frame costs system calls
        message_bytes = MiB
    elif pipeline and not platform.one_machine:  # each hop adds a message's time to the fill
        fitting = _WINDOW_BYTES * width // (max(pipeline.held, 1) * _window(pipeline))
        message_bytes = min(max(fitting, 32 * KiB), 128 * KiB if bulk else 64 * KiB)
    elif traits.streams != "few" and not platform.one_machine:
        # Streams that meet at one NIC should fit its switch port's queue. A host's parallel
        # streams use half of it: with shorter slices, the link idles less while a host reduces.
        streams = 2 * platform.per_host if traits.streams == "from a host" else platform.size - 1
        message_bytes = min(message_bytes, max(_QUEUE_BYTES // streams, 64 * KiB))
        message_bytes = max(min(message_bytes, _POOL_BYTES // 2 // platform.per_host), 4 * KiB)
    slice_bytes = max(message_bytes // width // 64 * 64, 16)
    shared_from_bytes = min(_shared_from_bytes(collective), slice_bytes)
    window = 1
    if pipeline:
        fitting = _WINDOW_BYTES // (max(pipeline.held, 1) * slice_bytes)
        window = min(_window(pipeline), max(fitting, _LEAST_WINDOW))
    return Tuning(
        slice_bytes, zero_copy_from_bytes, non_temporal_from_bytes, shared_from_bytes, window
    )


def _window(pipeline: Pipeline) -> int:
    """Enough to keep all hops busy, and as much again for their latency.

    More would only queue on the links, in front of the older slices that later hops wait for.
    """
    return max(math.ceil(2 * pipeline.span), _LEAST_WINDOW)


def tune_multicast(collective: str, platform: Platform) -> tuple[int, int]:
    """The length of a slice, and how many may lack credit. The roots share a receiver's window."""
    terms = (
        platform.multicast if platform.multicast and platform.multicast.window else Multicast(())
    )
    queue = _QUEUE_BYTES // terms.payload_bytes
    if collective == "allgather":
        # A root sends a slice once it has the others' last, so the switch holds one of each.
        roots = ROOTS_AT_ONCE if platform.size > ROOTS_AT_ONCE else max(platform.size - 1, 1)
        datagrams = min(terms.window, 2 * queue) // roots
    else:
        datagrams = min(terms.window, queue)
    # A slice is one or two full writes to the socket, and a root may have two or more under way.
    write = _MAX_WRITE_BYTES // terms.payload_bytes
    per_slice = 2 * write if datagrams >= 6 * write else max(min(datagrams // 2, write), 1)
    return per_slice * terms.payload_bytes, max(datagrams // per_slice, 1)
