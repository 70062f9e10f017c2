"""The parts of a topology, and their values where nobody has calibrated."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

Rate = float | tuple[tuple[float, float], ...]
"""Bytes a second: one number, or points (bytes of a rank's input and output, bytes a second)."""

Pair = tuple[int, int]
Node = int | str
"""A rank, or the name of a switch."""

MAX_LINKS = 1 << 17
"""In a file or a named topology, counting each way."""

_MiB = 1 << 20


class Link(NamedTuple):
    """The way from one rank or switch to another."""

    latency: float = 20e-6
    """A message's time in flight, during which both cores are free."""
    bandwidth: float = math.inf
    """Of the wire, in bytes of payload."""
    burst: float = 0.0
    """Bytes that an idle wire lets through at once, as a traffic shaper does."""


class Shared(NamedTuple):
    """A limit on all messages from any of `sources` to any of `targets`, such as a switch's."""

    name: str
    sources: frozenset[int]
    targets: frozenset[int]
    """The receiving ranks."""
    bandwidth: float
    burst: float = 0.0


class Processor(NamedTuple):
    """What a core's work costs. A message's overhead and rate count at each of its ends.

    Times are in seconds. A rate is bytes a second: one number, or points (bytes, rate), where the
    bytes are those of a rank's input and output together.
    """

    call: float = 0.2e-6
    """The fixed time of a call."""
    context_switch: float = 1.5e-6
    """The time to hand a core to the next rank, where ranks outnumber cores."""
    shm_overhead: float = 0.05e-6
    """A core's time for a message in shared memory."""
    tcp_overhead: float = 4e-6
    """A core's time for a message over TCP."""
    copy: Rate = ((_MiB, 35e9), (32 * _MiB, 14e9))
    """Of a core's copy between contiguous arrays."""
    strided_copy: Rate = ((_MiB, 3e9), (32 * _MiB, 2e9))
    """Of its copy from or to an array that is not contiguous."""
    reduce: Rate = ((_MiB, 30e9), (32 * _MiB, 14e9))
    """Bytes of each operand after the first."""
    fresh_memory: Rate = 3e9
    """What the first write to new pages costs, on top of the write."""
    shm_rate: Rate = ((_MiB, 20e9), (24 * _MiB, 14e9), (80 * _MiB, 12.5e9))
    """How fast a core moves a message's bytes in shared memory."""
    peer_read_rate: Rate = 6e9
    """Of reading a peer's buffer in place, which costs that peer nothing."""
    tcp_rate: Rate = ((_MiB, 6e9), (32 * _MiB, 4e9))
    """How fast it moves them over TCP."""
    memory_bus: Rate = math.inf
    """Bytes that all cores of a machine copy or reduce together."""
    setup: float = 0.0
    """Beyond `call`, of a call in shared memory that is not just one pass of short messages."""
    shared_read_rate: Rate = ((_MiB, 25e9), (32 * _MiB, 14e9))
    """Of copying from a peer's shared array."""
    shared_write_rate: Rate = 60e9
    """What writing over a chunk that a peer has read there costs, on top of the write."""
    uncached_memory: Rate = 25e9
    """What reading or writing an array that is in no cache costs, on top of the copy."""
    row_start: Rate = 30e9
    """What reading the first page of each row of a box costs there, on top of that."""
    uncached_call: float = 0.0
    """Beyond `call`, of a call on such arrays, whose own code has left the caches too."""


TIMES = (
    "call",
    "setup",
    "uncached_call",
    "context_switch",
    "shm_overhead",
    "tcp_overhead",
    "latency",
)
"""The fields that are seconds."""

NO_PROCESSOR_LIMITS = Processor(
    **{field: 0.0 if field in TIMES else math.inf for field in Processor._fields}
)

SHARED_MEMORY = Link(latency=0.2e-6)
LOOPBACK = Link(latency=1e-6)
ETHERNET = Link()
GIGABIT = 1e9 / 8 * 1448 / 1514
"""The payload that TCP carries over 1 Gbit/s, in packets of 1,500 bytes."""
USUAL_CONTENTION = 0.15


def both_ways(links: Mapping[tuple[Node, Node], Link]) -> dict[tuple[Node, Node], Link]:
    return {ends: link for (a, b), link in links.items() for ends in ((a, b), (b, a))}


def without_dead_ends(links: dict[tuple[Node, Node], Link]) -> dict[tuple[Node, Node], Link]:
    """Without the switches that have one neighbour, and those that this leaves with one."""
    neighbours: dict[Node, set[Node]] = defaultdict(set)
    for source, target in links:
        neighbours[source].add(target)
        neighbours[target].add(source)
    waiting = list(neighbours)
    while waiting:
        node = waiting.pop()
        if isinstance(node, str) and node in neighbours and len(neighbours[node]) < 2:
            for other in neighbours.pop(node):
                neighbours[other].remove(node)
                waiting.append(other)
    return {(a, b): link for (a, b), link in links.items() if a in neighbours and b in neighbours}
