"""The cheapest spanning out-tree of a dense directed graph, by Chu, Liu and Edmonds' method."""

from __future__ import annotations

import numpy as np

from plait.topology.network import Values


def cheapest_arborescence(costs: Values, root: int) -> list[int]:
    """Each node's parent, and the root for itself. `costs[v, u]` is that of the edge from u to v.

    Each node takes its cheapest edge. A cycle of those becomes one node, and an edge into it costs
    what it adds over the edge that it would replace. All nodes must be in reach of the root.
    """
    size = len(costs)
    rows = list(costs)
    heads = [np.full(size, node) for node in range(size)]
    outermost = np.arange(size)
    enclosing: dict[int, int] = {}
    taken: dict[int, tuple[int, int]] = {}
    done = {root}
    for start in range(size):
        node, trail = int(outermost[start]), dict[int, None]()
        while node not in done:
            tail = int(rows[node].argmin())
            taken[node], trail[node] = (tail, int(heads[node][tail])), None
            node = int(outermost[tail])
            if node not in trail:
                continue
            closing, node, member = node, len(rows), -1
            row, head = np.full(size, np.inf), heads[closing]
            while member != closing:
                member, _ = trail.popitem()
                added = rows[member] - rows[member][taken[member][0]]
                head = np.where(added < row, heads[member], head)
                row = np.minimum(row, added)
                enclosing[member] = node
                outermost[outermost == member] = node
            row[outermost == node] = np.inf
            rows.append(row)
            heads.append(head)
        done.update(trail)
    parents, entered = [root] * size, set[int]()
    for node in sorted(taken, reverse=True):
        if node not in entered:
            tail, inner = taken[node]
            parents[inner] = tail
            while inner != node:
                entered.add(inner)
                inner = enclosing[inner]
    return parents
