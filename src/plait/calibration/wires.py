"""The speed of each link between hosts, and of what the links share."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from plait.bench.trials import measure
from plait.runtime.group import Group
from plait.topology import Link

MAX_MATCHES = 15
"""With more hosts than one above this, the pairs that are left out count as typical."""

_PROBE_SECONDS = 0.1
_MAX_PROBE_BYTES = 24 << 20
_NOTICE, _DATA, _RECEIPT = range(3)

Pair = tuple[int, int]
Bytes = np.ndarray[tuple[int], np.dtype[np.uint8]]


class Limits(NamedTuple):
    """In bytes a second, and infinite where the links did not slow each other."""

    card: float
    switch: float


def matches(size: int) -> list[dict[int, int]]:
    """Each rank's opponent in each match of a round-robin tournament."""
    wheel = size - 1 + size % 2
    found = []
    for match in range(min(wheel, MAX_MATCHES)):
        opponents = {rank: (match - rank) % wheel for rank in range(wheel)}
        [idle] = [rank for rank, opponent in opponents.items() if rank == opponent]
        del opponents[idle]
        found.append(opponents | ({idle: wheel, wheel: idle} if wheel < size else {}))
    return found


def links(hosts: Group, tick: Callable[[], None]) -> dict[Pair, Link]:
    """`hosts` has one rank of each. A link's latency is here half of its round trip."""
    own = np.full((hosts.size, 3), np.nan)
    data = np.ones(_MAX_PROBE_BYTES, np.uint8)
    for opponents in matches(hosts.size):
        # One way at a time, or a receipt would queue behind the other way's data.
        for lower_sends in (True, False):
            hosts.barrier()
            if (peer := opponents.get(hosts.rank)) is None:
                continue
            if (hosts.rank < peer) == lower_sends:
                own[peer] = _probe(hosts, peer, data)
            else:
                _answer(hosts, peer, data)
        tick()
    rows = hosts.allgather(own, stack=True).tolist()
    pairs = ((a, b) for a in range(hosts.size) for b in range(hosts.size))
    return {(a, b): Link(*rows[a][b]) for a, b in pairs if not math.isnan(rows[a][b][0])}


def _probe(hosts: Group, peer: int, data: Bytes) -> Link:
    def deliver(nbytes: int, times: int = 1) -> list[float]:
        """When the receipt of each came, counting from the start."""
        hosts.send(np.array([nbytes, times]), peer, tag=_NOTICE)
        hosts.recv(data[:0], peer, tag=_RECEIPT)
        start, ends = time.perf_counter(), []
        for _ in range(times):
            hosts.send(data[:nbytes], peer, tag=_DATA)
            hosts.recv(data[:0], peer, tag=_RECEIPT)
            ends.append(time.perf_counter() - start)
        return ends

    trip = min(deliver(0)[0] for _ in range(5))
    nbytes = 24 << 10
    while (spent := deliver(nbytes, 2)[1] / 2 - trip) < _PROBE_SECONDS / 4 and nbytes < len(data):
        nbytes = min(nbytes * 4, len(data))
    nbytes = min(int(nbytes * _PROBE_SECONDS / max(spent, _PROBE_SECONDS / 4)), len(data))
    # The first message uses up a shaper's burst, and a disturbance can only slow the others.
    ends = deliver(nbytes, 7)
    each = min(late - early for early, late in zip(ends, ends[3:], strict=False)) / 3
    bandwidth = nbytes / max(each - trip, each / 2)
    shorts = []
    for _ in range(3):
        time.sleep(_PROBE_SECONDS / 8)
        shorts.append(deliver(nbytes // 8)[0] - trip)
    hosts.send(np.array([0, 0]), peer, tag=_NOTICE)
    return Link(trip / 2, bandwidth, max(0.0, nbytes // 8 - min(shorts) * bandwidth))


def _answer(hosts: Group, peer: int, room: Bytes) -> None:
    notice = np.zeros(2, int)
    while hosts.recv(notice, peer, tag=_NOTICE) == peer and notice[1]:
        hosts.send(room[:0], peer, tag=_RECEIPT)
        for _ in range(notice[1]):
            hosts.recv(room[: notice[0]], peer, tag=_DATA)
            hosts.send(room[:0], peer, tag=_RECEIPT)


def limits(hosts: Group, speeds: Mapping[Pair, float], tick: Callable[[], None]) -> Limits:
    """Use several links at once, each with what takes it the same time alone."""
    size, cards = hosts.size, []
    for sender in range(min(size, 3) if size > 2 else 0):
        peers = [(sender + step) % size for step in range(1, min(size, 8))]
        cards.append(_joint_speed(hosts, {(sender, peer): speeds[sender, peer] for peer in peers}))
    tick()
    across = {(a, a + size // 2): speeds[a, a + size // 2] for a in range(size // 2)}
    switch = _joint_speed(hosts, across) if len(across) > 1 else math.inf
    tick()
    return Limits(statistics.median(cards) if cards else math.inf, switch)


def contention(hosts: Group, card: float) -> float:
    """The share of its speed that a card loses when all send to it, against one in a ring."""
    if card == math.inf:
        return 0.0
    nbytes = min(int(card * _PROBE_SECONDS / 4), _MAX_PROBE_BYTES)
    ring, direct = measure(hosts, "allgather", nbytes, ["ring", "direct"], seconds=0.6)
    return min(max(1 - ring / direct, 0.0), 0.9)


def _joint_speed(hosts: Group, speeds: Mapping[Pair, float]) -> float:
    seconds = min(_PROBE_SECONDS, _MAX_PROBE_BYTES / sum(speeds.values()))
    lengths = {pair: int(speed * seconds) for pair, speed in speeds.items()}
    buffers = {pair: np.ones(n, "u1") for pair, n in lengths.items() if hosts.rank in pair}

    def times() -> Iterator[float]:
        for _ in range(3):
            hosts.barrier()
            start = time.perf_counter()
            started = [
                hosts.send(data, b, async_op=True)
                if a == hosts.rank
                else hosts.recv(data, a, async_op=True)
                for (a, b), data in buffers.items()
            ]
            for request in started:
                request.wait()
            yield hosts.allreduce(np.array([time.perf_counter() - start]), op="max")[0]

    spent = float(min(times()))
    # Links that share nothing take one time together, and two that share all take twice that.
    return sum(lengths.values()) / spent if spent > 1.4 * seconds else math.inf
