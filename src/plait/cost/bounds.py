"""Times that no schedule can beat, from what must cross each cut and enter each rank."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from plait.cost.rates import seconds_a_byte
from plait.schedule.collectives import collective_named
from plait.topology import Topology

_ALL_CUTS_UP_TO = 8  # hosts


class Bound(NamedTuple):
    seconds: float
    cause: str


def lower_bound(
    collective: str, topology: Topology, nbytes: int, root: int = 0, *, shared: bool = False
) -> Bound:
    """`nbytes` is the whole vector, and `shared` says that the arrays are shared ones."""
    collective_named(collective).check_group(topology.size, root)
    bounds = [Bound(0, "the call itself")]
    if topology.size > 1:
        bounds += _latency(topology), _intake(collective, topology, nbytes, root, shared)
        bounds += _cuts(collective, topology, nbytes, root)
    seconds, cause = max(bounds)
    return Bound(seconds + topology.processor.call, cause)


def _must_enter(collective: str, size: int, ranks: Set[int], root: int) -> float:
    """The share of the vector that must enter these ranks from the others."""
    inside, outside, has_root = len(ranks) / size, 1 - len(ranks) / size, root in ranks
    return {
        "allreduce": 1.0,
        "reduce": has_root,
        "scan": max(ranks) >= len(ranks),
        "broadcast": not has_root,
        "allgather": outside,
        "gather": outside * has_root,
        "reduce_scatter": inside,
        "scatter": inside * (not has_root),
        "alltoall": len(ranks) * outside,
        "barrier": 0.0,
    }[collective]


def _latency(topology: Topology) -> Bound:
    """A call returns only when its rank has heard from all others."""
    links = [*topology.links.values(), topology.remote]
    if topology.host_count < topology.size:
        links.append(topology.local)
    quickest = min(link.latency for link in links if link)
    if topology.is_regular and topology.remote and topology.host_count > 1:
        quickest = topology.remote.latency
    hops = max(len(topology.route(0, rank)) - 1 for rank in range(1, topology.size))
    return Bound(hops * quickest, "the latency to the farthest rank")


def _intake(collective: str, topology: Topology, nbytes: int, root: int, shared: bool) -> Bound:
    processor, size = topology.processor, topology.size
    rates = [processor.tcp_rate]
    if topology.shared_memory and topology.host_count < size:
        rates += processor.shm_rate, processor.peer_read_rate
    blocks = size if collective_named(collective).per_rank else 1
    held = np.array([nbytes / blocks * collective_named(collective).blocks_held(size)])
    cost = min(float(seconds_a_byte(rate, held)[0]) for rate in rates)
    if shared and topology.shared_memory and topology.host_count < size:
        # The sender may do half of the copying.
        cost = min(cost, float(seconds_a_byte(processor.shared_read_rate, held)[0]) / 2)
    share = max(_must_enter(collective, size, {rank}, root) for rank in (root, (root + 1) % size))
    return Bound(share * nbytes * cost, "the rate at which a core takes data in")


def _cuts(collective: str, topology: Topology, nbytes: int, root: int) -> Iterator[Bound]:
    everyone = frozenset(range(topology.size))
    for side in _sides(topology, root):
        for inside, outside in ((side, everyone - side), (everyone - side, side)):
            share = _must_enter(collective, topology.size, inside, root)
            few = sorted(side)[:8]
            ranks = f"{', '.join(map(str, few))}{', ...' * (len(side) > len(few))}"
            way = f"{'into' if inside is side else 'out of'} rank{'s' * (len(side) > 1)} {ranks}"
            yield Bound(share * nbytes / _capacity(topology, outside, inside), f"the links {way}")
    if collective == "allreduce" and topology.host_count > 1:
        # Each element must be sent 2 (H - 1) times between hosts, as in the problem of gossip.
        traffic, hosts = 2 * (topology.host_count - 1) * nbytes, topology.hosts
        capacity = topology.card * topology.host_count
        if topology.size <= 64 or topology.remote is None:
            pairs = (
                topology.links if topology.remote is None else itertools.permutations(everyone, 2)
            )
            links = (topology.link(a, b) for a, b in pairs if hosts[a] != hosts[b])
            capacity = min(capacity, math.fsum(link.bandwidth for link in links if link))
        yield Bound(traffic / capacity, "all links between hosts together")


def _sides(topology: Topology, root: int) -> Iterator[frozenset[int]]:
    hosts = range(topology.host_count)
    if len(hosts) <= _ALL_CUTS_UP_TO:
        sets = [c for n in range(1, len(hosts) // 2 + 1) for c in itertools.combinations(hosts, n)]
    else:
        singles = hosts if len(hosts) <= 64 else (0, topology.hosts[root], hosts[-1])
        sets = [*((host,) for host in singles), tuple(hosts[: len(hosts) // 2])]
    for chosen in map(set, sets):
        yield frozenset(rank for rank, host in enumerate(topology.hosts) if host in chosen)


def _capacity(topology: Topology, sources: Set[int], targets: Set[int]) -> float:
    """Both sides are made of whole hosts."""
    listed = [
        link.bandwidth for (a, b), link in topology.links.items() if a in sources and b in targets
    ]
    if topology.remote and (unlisted := len(sources) * len(targets) - len(listed)):
        listed.append(unlisted * topology.remote.bandwidth)
    cards = min(len(Counter(topology.hosts[rank] for rank in side)) for side in (sources, targets))
    shared = (s.bandwidth for s in topology.shared if sources <= s.sources and targets <= s.targets)
    return min(math.fsum(listed), cards * topology.card, *shared)
