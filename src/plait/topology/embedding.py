"""Finds ways to renumber ranks so that each pair lands on a pair of the kind that it needs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping

Pair = tuple[int, int]

_MAX_TRIES = 20_000


class Embedder:
    """`needs` gives the kind of some pairs, and `offers` the pairs that will do for each kind."""

    def __init__(
        self, size: int, needs: Mapping[Pair, Hashable], offers: Mapping[Hashable, Iterable[Pair]]
    ) -> None:
        self._size = size
        self._orders: dict[tuple[int, ...], list[int]] = {}
        outward = {kind: [0] * size for kind in offers}
        inward = {kind: [0] * size for kind in offers}
        for kind, pairs in offers.items():
            for source, target in pairs:
                outward[kind][source] |= 1 << target
                inward[kind][target] |= 1 << source
        # For each rank: the other end, and the places left to this rank by each place of that end.
        self._ties: list[list[tuple[int, list[int]]]] = [[] for _ in range(size)]
        for (source, target), kind in needs.items():
            self._ties[target].append((source, outward[kind]))
            self._ties[source].append((target, inward[kind]))

    def embeddings(self, pinned: Mapping[int, int]) -> Iterator[tuple[int, ...]]:
        """Each rank's place. The search gives up after a fixed number of tries."""
        if (first := tuple(pinned)) not in self._orders:
            self._orders[first] = self._order(list(first))
        order = self._orders[first]
        places = [-1] * self._size
        untried: list[int] = []
        taken, is_deeper = 0, True
        for _ in range(_MAX_TRIES):
            if is_deeper:
                rank = order[len(untried)]
                free = (1 << pinned[rank] if rank in pinned else (1 << self._size) - 1) & ~taken
                for other, allowed in self._ties[rank]:
                    if places[other] >= 0:
                        free &= allowed[places[other]]
                untried.append(free)
            rank = order[len(untried) - 1]
            if places[rank] >= 0:
                taken ^= 1 << places[rank]
                places[rank] = -1
            is_deeper = False
            if lowest := untried[-1] & -untried[-1]:
                untried[-1] ^= lowest
                places[rank], taken = lowest.bit_length() - 1, taken | lowest
                is_deeper = len(untried) < self._size
                if not is_deeper:
                    yield tuple(places)
            elif len(untried) > 1:
                untried.pop()
            else:
                return

    def _order(self, first: list[int]) -> list[int]:
        """Next is always the rank that is tied to the most ranks before it."""
        order, ties = [], dict.fromkeys(range(self._size), 0)
        while ties:
            order.append(rank := first.pop() if first else max(ties, key=ties.__getitem__))
            del ties[rank]
            for other, _ in self._ties[rank]:
                if other in ties:
                    ties[other] += 1
        return order
