"""Rings and chains that are laid along a topology's fast links."""

from __future__ import annotations

from collections.abc import Sequence

from plait.topology import Topology

_SEARCHED_UP_TO = 64
_MAX_TRIES = 20_000


def fast_order(topology: Topology) -> tuple[int, ...] | None:
    """The ranks in the order of a ring that beats 0, 1, 2, ..., if one is found."""
    ranks = range(topology.size)
    by_host = tuple(sorted(ranks, key=topology.hosts.__getitem__))
    is_searched = topology.links and topology.size <= _SEARCHED_UP_TO
    if not is_searched and by_host == tuple(ranks):
        return None
    best = max(tuple(ranks), by_host, key=lambda order: _merit(topology, order))
    if is_searched:
        widths = [[_width(topology, a, b) for b in ranks] for a in ranks]
        for least in sorted({width for row in widths for width in row}, reverse=True):
            if least <= _merit(topology, best)[0]:
                break
            if order := _cycle(widths, least):
                return order
    return None if best == tuple(ranks) else best


def _width(topology: Topology, source: int, target: int) -> float:
    link = topology.link(source, target)
    return link.bandwidth if link and source != target else 0


def _merit(topology: Topology, order: Sequence[int]) -> tuple[float, int]:
    hops = list(zip(order, [*order[1:], order[0]], strict=True))
    crossings = sum(topology.hosts[a] != topology.hosts[b] for a, b in hops)
    return min(_width(topology, a, b) for a, b in hops), -crossings


def _cycle(widths: list[list[float]], least: float) -> tuple[int, ...] | None:
    """A way through all ranks and back over links of at least this width, widest first."""
    ranks = range(len(widths))
    onward = [
        sorted((b for b in ranks if row[b] >= least), key=lambda b: -row[b]) for row in widths
    ]
    path, untried = [0], [iter(onward[0])]
    for _ in range(_MAX_TRIES):
        if len(path) == len(ranks) and 0 in onward[path[-1]]:
            return tuple(path)
        if (
            following := next((rank for rank in untried[-1] if rank not in path), None)
        ) is not None:
            path.append(following)
            untried.append(iter(onward[following]))
        elif len(path) > 1:
            path.pop()
            untried.pop()
        else:
            break
    return None
