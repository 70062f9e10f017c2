"""Who is whose neighbour in a grid or a graph of ranks."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from plait.mpi.constants import (
    ERR_ARG,
    ERR_DIMS,
    ERR_RANK,
    PROC_NULL,
    UNWEIGHTED,
    WEIGHTS_EMPTY,
)
from plait.mpi.errors import invalid


def ranks(values: Iterable[int] | None, size: int) -> list[int]:
    numbers = [operator.index(value) for value in (() if values is None else values)]
    if strays := [number for number in numbers if not 0 <= number < size]:
        raise invalid(ERR_RANK, f"there is no rank {strays[0]}: they run from 0 to {size - 1}")
    return numbers


def weights(values: Any, edges: int) -> list[int] | None:
    if values is None or values is UNWEIGHTED:
        return None
    numbers = [] if values is WEIGHTS_EMPTY else [operator.index(value) for value in values]
    if len(numbers) != edges:
        raise invalid(ERR_ARG, f"expected {edges} weights, not {len(numbers)}")
    return numbers


class Grid(NamedTuple):
    """Ranks run through it in C's order."""

    dims: list[int]
    periods: list[int]

    @classmethod
    def checked(cls, dims: Sequence[int], periods: Any, size: int) -> Grid:
        lengths = [operator.index(length) for length in dims]
        flags = periods if isinstance(periods, Iterable) else [periods] * len(lengths)
        grid = cls(lengths, [int(bool(flag)) for flag in flags])
        if len(grid.periods) != len(lengths):
            raise invalid(ERR_ARG, f"expected {len(lengths)} periods, not {len(grid.periods)}")
        if min(lengths, default=1) < 1 or grid.size > size:
            raise invalid(ERR_DIMS, f"{size} ranks cannot form a grid of {lengths}")
        return grid

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def coords(self, rank: int) -> list[int]:
        [rank] = ranks([rank], self.size)
        return [rank // math.prod(self.dims[axis + 1 :]) % n for axis, n in enumerate(self.dims)]

    def rank(self, coords: Sequence[int]) -> int:
        """`PROC_NULL` beyond an edge."""
        if len(coords) != len(self.dims):
            raise invalid(ERR_ARG, f"expected {len(self.dims)} coordinates, not {len(coords)}")
        rank = 0
        for coord, length, is_periodic in zip(coords, self.dims, self.periods, strict=True):
            if not is_periodic and not 0 <= coord < length:
                return PROC_NULL
            rank = rank * length + operator.index(coord) % length
        return rank

    def shifted(self, rank: int, axis: int, steps: int) -> int:
        if not 0 <= axis < len(self.dims):
            raise invalid(ERR_DIMS, f"a grid of {self.dims} has no direction {axis}")
        coords = self.coords(rank)
        coords[axis] += steps
        return self.rank(coords)

    def neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        axes = range(len(self.dims))
        found = [self.shifted(rank, axis, step) for axis in axes for step in (-1, 1)]
        return found, found.copy()


class Graph(NamedTuple):
    """Rank r's edges end at `ends[r]`."""

    ends: list[int]
    edges: list[int]

    @classmethod
    def checked(cls, index: Sequence[int], edges: Sequence[int], size: int) -> Graph:
        ends = [operator.index(end) for end in index]
        if len(ends) > 1 and ends[0] == 0 and len(ends) == size + 1:  # as SciPy's `indptr`
            del ends[0]
        if len(ends) > size or ends != sorted(ends) or [0, *ends][-1] != len(edges):
            raise invalid(ERR_ARG, f"{ends} is no index of {len(edges)} edges on {size} ranks")
        return cls(ends, ranks(edges, len(ends)))

    @property
    def size(self) -> int:
        return len(self.ends)

    def neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        [rank] = ranks([rank], self.size)
        found = self.edges[self.ends[rank - 1] if rank else 0 : self.ends[rank]]
        return found, found.copy()


class Adjacency(NamedTuple):
    """One rank's edges in a distributed graph."""

    sources: list[int]
    destinations: list[int]
    weights: tuple[list[int], list[int]] | None

    def neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        return self.sources.copy(), self.destinations.copy()


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill in the zeros, with lengths that descend and are as near to each other as can be."""
    given = [operator.index(n) for n in dims] if isinstance(dims, Iterable) else [0] * dims
    rest, remainder = divmod(nnodes, math.prod(filter(None, given)))
    is_possible = rest > 0 and not remainder and min(given, default=0) >= 0
    choices = list(_factorings(rest, given.count(0), rest)) if is_possible else []
    if not choices:
        raise invalid(ERR_DIMS, f"{nnodes} ranks cannot form a grid of {given}")
    best = iter(min(choices, key=lambda each: (each[0] - each[-1], -each[-1]) if each else ()))
    return [length or next(best) for length in given]


def _factorings(number: int, factors: int, largest: int) -> Iterator[list[int]]:
    if number == 1:
        yield [1] * factors
    elif factors:
        for first in range(2, min(number, largest) + 1):
            if number % first == 0:
                yield from ([first, *r] for r in _factorings(number // first, factors - 1, first))
