"""Routes each chunk round the loaded links.

A link's price grows exponentially with its load, as in the multiplicative-weights method for
packing trees and flows.
"""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Iterable

from plait.synth.problem import Leg

Tree = dict[int, int]
"""The rank that each rank gets a chunk from, parents first."""

_STEEPNESS = 2.0**12
_MAX_LINKS_VISITED = 1 << 20


class OutOfTime(Exception):
    pass


def check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfTime


class Router:
    def __init__(self, leg: Leg, chunks: int, least_rounds: float, deadline: float) -> None:
        self._leg, self._chunks, self._deadline = leg, chunks, deadline
        self._widths = widths = leg.widths
        self._capacities = [limit.width * max(least_rounds, 1) for limit in widths.limits]
        self._loads = [0] * len(widths.limits)
        self._prices = [self._price(at) for at in range(len(widths.limits))]
        self._onward = [
            [
                (far, widths.passed[near, far])
                for far in (*(r for r in own if r > near), *(r for r in own if r < near))
            ]
            for near, own in enumerate(widths.onward)
        ]

    def route(self, pull: float) -> dict[int, Tree]:
        pieces, chunks = self._leg.pieces, self._chunks
        work = len(pieces) * chunks * len(self._widths.links)
        batches = self._batches(-(-work // _MAX_LINKS_VISITED))
        trees: dict[int, Tree] = {}
        # A second pass lets the first chunks see the load of the last.
        for _ in range(2 if 2 * work < _MAX_LINKS_VISITED else 1):
            for part in range(chunks):
                for batch in batches:
                    check_time(self._deadline)
                    addresses = [number * chunks + part for number in batch]
                    for address in addresses:
                        self._load(trees.get(address, {}), -1)
                    wanted = [pieces[number].after for number in batch]
                    is_tree = len(wanted[0]) > 1
                    whole = self._grow(
                        pieces[batch[0]].before, wanted, pull if is_tree else 1, is_tree
                    )
                    for address, ranks in zip(addresses, wanted, strict=True):
                        trees[address] = _part(whole, ranks)
                        self._load(trees[address], 1)
        return trees

    def _batches(self, most: int) -> list[list[int]]:
        """Pieces that one search routes. Sources take turns, so none gets all the best links."""
        singles: dict[frozenset[int], list[int]] = defaultdict(list)
        turns = []
        for number, (before, after) in self._leg.pieces.items():
            if len(after) > 1:
                turns.append((0, [number]))
            else:
                singles[before].append(number)
        for numbers in singles.values():
            count = -(-len(numbers) // most)
            turns += ((turn, numbers[turn::count]) for turn in range(count))
        return [batch for _, batch in sorted(turns)]

    def _grow(
        self, holders: frozenset[int], wanted: list[frozenset[int]], pull: float, is_tree: bool
    ) -> Tree:
        prices, missing = self._prices, set().union(*wanted)
        tree: Tree = {}
        reached = dict.fromkeys(holders, 0.0)
        offers: list[tuple[float, int, float, int, int, list[int]]] = []
        fresh, count = sorted(holders), 0
        while missing:
            for near in fresh:
                base = pull * reached[near]
                for far, passed in self._onward[near]:
                    if far not in reached:
                        price = sum([prices[at] for at in passed])
                        heapq.heappush(
                            offers, (base + price, count := count + 1, price, near, far, passed)
                        )
            key, _, offered, near, far, passed = heapq.heappop(offers)
            fresh = []
            if far in reached:
                continue
            if (price := sum([prices[at] for at in passed])) > offered:  # a switch has filled
                heapq.heappush(
                    offers, (key + price - offered, count := count + 1, price, near, far, passed)
                )
                continue
            tree[far], reached[far], fresh = near, reached[near] + price, [far]
            missing.discard(far)
            if is_tree:
                self._load({far: near}, 1)
        if is_tree:
            self._load(tree, -1)
        return tree

    def _load(self, tree: Tree, change: int) -> None:
        for far, near in tree.items():
            for at in self._widths.passed[near, far]:
                self._loads[at] += change
                self._prices[at] = self._price(at)

    def _price(self, at: int) -> float:
        capacity = self._capacities[at]
        price: float = _STEEPNESS ** min((self._loads[at] + 1) / capacity, 50) / capacity
        return price


def _part(tree: Tree, ranks: Iterable[int]) -> Tree:
    """What leads to these ranks."""
    part: Tree = {}
    for rank in sorted(ranks):
        way = []
        while rank in tree and rank not in part:
            way.append(rank)
            rank = tree[rank]
        part |= {rank: tree[rank] for rank in reversed(way)}
    return part
