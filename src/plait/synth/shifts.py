"""Symmetries of a large network, so that the trees of a few roots can serve for all.

Clusters repeat a part, such as a box, a leaf or a row. With the ranks numbered part by part, adding
1 to a digit of their numbers, in some mixed base, leaves the network as it is. Such shifts form a
group in which only the identity fixes a rank.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait.cost.partitions import partitions
from plait.topology.network import Network, Numbers

_Colours = np.ndarray[Any, np.dtype[np.uint64]]


class Shifts(NamedTuple):
    members: Numbers
    """A row for each, with the place of each rank. The identity is first."""
    orbits: Numbers
    """For each edge, a number that it shares with those that the shifts take it to."""

    @classmethod
    def none(cls, network: Network) -> Shifts:
        return cls(np.arange(network.ranks)[None], np.arange(len(network.tails)))


def shifts_of(network: Network) -> Shifts:
    """The largest group, with the ranks as they are numbered or sorted by their parts."""
    colours = _edge_colours(network, np.arange(network.ranks))
    orders = dict.fromkeys([tuple(range(network.ranks)), _by_parts(network)])
    found = (_along(network, np.array(order), colours) for order in orders)
    return max(found, key=lambda shifts: len(shifts.members))


def _by_parts(network: Network) -> tuple[int, ...]:
    """Within a part, by the switches that a rank is on: those of one rail then line up."""
    keys: list[list[int]] = [[] for _ in range(network.ranks)]
    for partition in partitions(network)[:0:-1]:
        for number, part in enumerate(partition):
            for rank in part:
                keys[rank].append(number)
    for at in np.lexsort((network.heads, network.bandwidths)).tolist():
        if network.tails[at] < network.ranks <= network.heads[at]:
            keys[network.tails[at]].append(int(network.heads[at]))
    return tuple(sorted(range(network.ranks), key=keys.__getitem__))


def _along(network: Network, order: Numbers, colours: _Colours) -> Shifts:
    size, places, kinds = network.ranks, np.arange(network.ranks), np.sort(colours)
    # For each place value, the digits below it that give the largest group: their base, their
    # shift, and the colours of the edges after it.
    best: dict[int, tuple[int, list[tuple[int, Numbers, _Colours]]]] = {1: (1, [])}
    for high in (value for value in range(2, size + 1) if size % value == 0):
        lows = [low for low in best if high % low == 0]
        best[high] = max((best[low] for low in lows), key=lambda each: each[0])
        for low in lows:
            count, digits = best[low]
            if count * (base := high // low) > best[high][0]:
                shift = np.empty(size, np.int64)
                shift[order] = order[places - places % high + (places + low) % high]
                if np.array_equal(np.sort(moved := _edge_colours(network, shift)), kinds):
                    best[high] = count * base, [*digits, (base, shift, moved)]
    members = places[None]
    _, first, orbits = np.unique(colours, return_index=True, return_inverse=True)
    kinds = colours[first]
    for base, shift, moved in best[size][1]:
        powers, images = [members], first[np.searchsorted(kinds, moved)]
        for _ in range(base - 1):
            powers.append(shift[powers[-1]])
            orbits = np.minimum(orbits, orbits[images])
        members = np.concatenate(powers)
    return Shifts(members, np.unique(orbits, return_inverse=True)[1])


def _edge_colours(network: Network, places: Numbers) -> _Colours:
    """A hash of each edge's bandwidth and ends, with each switch known by what it is joined to.

    Switches that this does not tell apart, such as spines, can share their load equally.
    """
    nodes = np.zeros(network.nodes, np.uint64)
    nodes[: network.ranks] = _mixed(places.astype(np.uint64), 1)
    speeds, count = _mixed(network.bandwidths.copy().view(np.uint64), 2), 0
    while count < (count := len(np.unique(nodes))):
        around = _mixed(nodes, 3)
        np.add.at(around, network.heads, _mixed(nodes[network.tails] + speeds, 4))
        np.add.at(around, network.tails, _mixed(nodes[network.heads] + speeds, 5))
        nodes[network.ranks :] = around[network.ranks :]
    return _mixed(_mixed(nodes[network.tails] + speeds, 6) + nodes[network.heads], 7)


def _mixed(values: _Colours, salt: int) -> _Colours:
    values = values + np.uint64(salt << 40)
    for _ in range(3):
        values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return values
