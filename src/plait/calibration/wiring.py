"""From measured links to a topology's, without the noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping

from plait.calibration import wires
from plait.topology import Link, Shared, Topology
from plait.topology.parts import ETHERNET

# Links that differ by less than this factor count as equal.
_ALIKE = 1.2


def evened(measured: Mapping[wires.Pair, Link]) -> tuple[dict[wires.Pair, Link], Link]:
    """Give links that are alike their median speed. Also return the usual link."""
    kinds: list[list[wires.Pair]] = []
    for pair in sorted(measured, key=lambda pair: -measured[pair].bandwidth):
        if not kinds or measured[pair].bandwidth * _ALIKE < _median(measured, kinds[-1]).bandwidth:
            kinds.append([])
        kinds[-1].append(pair)
    links = {
        pair: _median(measured, kind)._replace(latency=measured[pair].latency)
        for kind in kinds
        for pair in kind
    }
    return links, _median(measured, max(kinds, key=len))


def _median(measured: Mapping[wires.Pair, Link], pairs: list[wires.Pair]) -> Link:
    return Link(*map(statistics.median, zip(*(measured[pair] for pair in pairs), strict=True)))


def wired(
    topology: Topology,
    measured: Mapping[wires.Pair, Link],
    usual: Link,
    limits: wires.Limits,
    latency: float,
) -> Topology:
    """`measured` is by host. Only what sets a link apart from the usual one is kept."""
    card, hosts = limits.card, topology.hosts
    fastest = max(link.bandwidth for link in measured.values())
    # A single link that fills the card measures it better. Two hosts have nothing else to fill it.
    if card < fastest * _ALIKE or topology.host_count == 2:
        card = fastest

    def simplified(link: Link) -> Link:
        is_far = link.latency > 3 * usual.latency + ETHERNET.latency
        delay = latency + (link.latency - usual.latency) * is_far
        if link.bandwidth * _ALIKE > card:
            return Link(delay)
        return link._replace(latency=delay)

    remote = simplified(usual)
    members = [[r for r, host in enumerate(hosts) if host == h] for h in range(topology.host_count)]
    links: dict[wires.Pair, Link] = {}
    shared: list[Shared] = []
    for (a, b), link in ((pair, simplified(each)) for pair, each in measured.items()):
        if link != remote:
            links |= {(source, target): link for source in members[a] for target in members[b]}
        if link.bandwidth < math.inf and len(members[a]) * len(members[b]) > 1:
            sides = frozenset(members[a]), frozenset(members[b])
            shared.append(Shared(f"the link from host {a} to host {b}", *sides, *link[1:]))
    if limits.switch < math.inf:
        half = frozenset(rank for rank, host in enumerate(hosts) if host < topology.host_count // 2)
        rest = frozenset(range(topology.size)) - half
        shared += (
            Shared("the switch, outward", half, rest, limits.switch),
            Shared("the switch, inward", rest, half, limits.switch),
        )
    burst = usual.burst if card < math.inf else 0.0
    return topology.replace(remote=remote, links=links, card=card, card_burst=burst, shared=shared)
