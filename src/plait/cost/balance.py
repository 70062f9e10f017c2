"""Spreads each pair's traffic over its ways so that the busiest link is as little busy as can be.

That is a multi-commodity flow, solved by column generation. A linear program mixes the routings
found so far. Its dual gives each link a price, and the cheapest ways at those prices are the next
routing. They also bound what any routing can reach, which ends the search. The result is always a
real routing, so its price cannot be below a cut's bound.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from plait.topology.network import Numbers, Traffic, Values
from plait.topology.ways import Matrix, Ways

_CLOSE = 0.002
# Counts, not a clock, so that all ranks stop at the same point.
_MAX_PASSES = 40
_MAX_ENTRIES = 1 << 21  # of all the linear programs together
_MAX_GROUPS = 1 << 14  # with more pairs, those of one source are mixed alike
_RELUCTANCE = 1e-4  # to leave the usual ways, so that only what must move does


class _Routing(NamedTuple):
    lengths: Values
    groups: Numbers
    """Those that gained by it when it was found."""
    change: Matrix
    """To the time of each edge, if one of them leaves its usual ways for it."""


class Balance:
    def __init__(self, ways: Ways, traffic: Traffic) -> None:
        self._ways, self._traffic = ways, traffic
        self._pairs = np.arange(len(traffic.sources))
        self._groups = self._pairs if len(self._pairs) <= _MAX_GROUPS else traffic.sources
        self._routings: list[_Routing] = []
        self._moved = np.zeros(0)
        """The share that takes each row of the routings."""
        self.totals: Values = self._search()
        """What each edge carries."""

    def shares(self) -> Matrix:
        """A row for each pair: the share of its traffic that each edge carries."""
        sources, targets, _ = self._traffic
        left, first, parts = np.ones(len(sources)), 0, []
        for lengths, groups, _ in self._routings:
            if first == len(self._moved):  # the rest were found too late to be mixed in
                break
            moved = np.zeros(self._groups.max() + 1)
            moved[groups] = self._moved[first : first + len(groups)]
            first += len(groups)
            if len(pairs := np.flatnonzero(moved[self._groups])):
                some = Traffic(sources[pairs], targets[pairs], moved[self._groups[pairs]])
                parts.append(self._ways.spread(some, pairs, lengths))
                parts[-1].resize(len(sources), len(lengths))
                left[pairs] -= some.amounts
        usual = self._ways.spread(Traffic(sources, targets, np.maximum(left, 0)), self._pairs)
        return sum(parts, usual)

    def _search(self) -> Values:
        ways, bandwidths = self._ways, self._ways.network.bandwidths
        usual = ways.spread(self._traffic, self._groups)
        totals: Values = usual.sum(0)
        if not (longest := (totals / bandwidths).max(initial=0)):
            return totals
        time = 1 / bandwidths / longest  # in which the usual ways take 1
        busy = totals * time
        prices, least, entries = 1.0 * (busy > 1 - _CLOSE), 0.0, 0
        mixed = usual
        for _ in range(_MAX_PASSES):
            # The dual prices few edges. A price for every busy one relieves many at once.
            for each in prices, np.round(busy / busy.max(), 2) ** 8 + 1e-3:
                lengths = ways.lengths(each)
                cheapest = ways.spread(self._traffic, self._groups, lengths)
                costs = cheapest @ (each * time)
                least = max(least, costs.sum() / each.sum())
                if least >= (1 - _CLOSE) * busy.max():
                    return _totals(mixed)
                gaining = np.flatnonzero(costs < (1 - 1e-6) * (mixed @ (each * time)))
                change = cheapest[gaining] - usual[gaining]
                self._routings.append(_Routing(lengths, gaining, change))
            changes = sparse.vstack([each.change for each in self._routings], "csr")
            owners = np.concatenate([each.groups for each in self._routings])
            entries += changes.nnz
            solved = None
            if entries <= _MAX_ENTRIES and len(owners) > len(self._moved):
                solved = _mix(totals * time, changes * time, owners)
            if solved is None:
                break
            self._moved, prices = solved
            places = owners, np.arange(len(owners))
            mixing = sparse.csr_array((self._moved, places), (usual.shape[0], len(owners)))
            mixed = usual + mixing @ changes
            busy = mixed.sum(0) * time
        return _totals(mixed)


def _totals(loads: Matrix) -> Values:
    totals: Values = np.maximum(loads.sum(0), 0)
    return totals


def _mix(busy: Values, changes: Matrix, owners: Numbers) -> tuple[Values, Values] | None:
    """The share of each change to make, and the price of each edge."""
    from scipy.optimize import linprog  # slow to import, and often the usual ways are the best

    count, edges = changes.shape
    _, groups = np.unique(owners, return_inverse=True)
    # Groups with the same choices, such as the pairs between two switches, choose as one.
    marks = (changes @ np.random.default_rng(0).random(edges)).astype(np.float32).view(np.uint32)
    marks = marks.astype(np.int64)
    _, kinds = np.unique(np.bincount(groups, marks * (marks % 1021 + 1)), return_inverse=True)
    _, firsts, merged = np.unique(
        np.column_stack([kinds[groups], marks]), True, return_inverse=True, axis=0
    )
    together = sparse.csr_array((np.ones(count), (merged, np.arange(count))))
    kind = kinds[groups[firsts]]
    repeats = np.bincount(merged) / np.bincount(kinds)[kind]  # a routing may be found again
    whole = sparse.csr_array((repeats, (kind, np.arange(len(firsts)))))
    longest = sparse.csr_array(-np.ones((edges, 1)))
    matrix = sparse.block_array([[(together @ changes).T, longest], [whole, None]])
    limits = np.concatenate([-busy, np.ones(whole.shape[0])])
    costs = np.append(np.bincount(merged) * _RELUCTANCE / (groups.max() + 1), 1)
    result = linprog(costs, matrix, limits, method="highs-ipm")
    if not result.success:
        return None
    moved = np.maximum(result.x[merged], 0)
    moved /= np.maximum(np.bincount(groups, moved), 1)[groups]
    return moved, np.maximum(-result.ineqlin.marginals[:edges], 0)
