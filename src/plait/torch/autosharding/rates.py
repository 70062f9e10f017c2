"""How fast a rank computes, and how fast tensors move along each dimension of a mesh."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

from plait.sharding import Layout, plan
from plait.sharding.graph import Rates
from plait.sharding.layout import Shape
from plait.torch.autosharding.moves import Mesh
from plait.torch.autosharding.splits import (
    TERM,
    Cut,
    Grid,
    Split,
    Step,
    most_elements,
    steps_between,
)

_SIDE, _ELEMENTS, _TURNS = 512, 1 << 23, 5
_SHORT, _LONG = 1 << 10, 1 << 20
"""The elements of the two moves from which the price of each kind is drawn as a line."""

_SAMPLES = {
    "allgather": (Cut(1), None),
    "reduce_scatter": (TERM, Cut(1)),
    "alltoall": (Cut(1), Cut(2)),
    "allreduce": (TERM, None),
}

_Timer = Callable[[Shape, Split, Split], float]
"""The seconds of one move of float32, which all groups along its dimension make at once."""


def _measure(
    mesh: Mesh, action: Callable[[], object], before: Callable[[], object] = int
) -> torch.Tensor:
    """The slowest rank's seconds, for each of several turns."""
    times = []
    for _ in range(1 + _TURNS):
        mesh.group.barrier()
        before()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    slowest: torch.Tensor = mesh.group.allreduce(torch.tensor(times[1:], device="cpu"), op="max")
    return slowest


def measure_rates(mesh: Mesh, dtype: torch.dtype) -> Rates:
    """While all ranks compute. They all call it. A disturbance only slows, so the best counts."""
    matrix, vector = (torch.ones(n, dtype=dtype, device="cpu") for n in ((_SIDE, _SIDE), _ELEMENTS))
    products = _measure(mesh, lambda: [matrix @ matrix for _ in range(4)])
    passes = _measure(mesh, lambda: [vector.mul_(1) for _ in range(4)])
    return Rates(8 * _SIDE**3 / float(products.min()), 8 * vector.nbytes / float(passes.min()))


class MovePrices:
    def __init__(self, grid: Grid, timer: _Timer) -> None:
        self._grid = grid
        self._lines: dict[tuple[int, str], tuple[float, float]] = {}
        for dim in (dim for dim, ranks in enumerate(grid.sizes) if ranks > 1):
            for kind, cuts in _SAMPLES.items():
                self._lines[dim, kind] = self._line(timer, dim, *cuts)
        self.seconds = functools.cache(self._seconds)

    @classmethod
    def measured(cls, mesh: Mesh) -> MovePrices:
        """All ranks call it. As in a step, each move follows work that empties the caches."""
        work = torch.ones(_ELEMENTS, device="cpu").neg_

        def timer(shape: Shape, source: Split, target: Split) -> float:
            local_shape = mesh.grid.local_shape(shape, source, mesh.mover.place)
            x = torch.ones(local_shape, dtype=torch.float32, device="cpu")
            move = functools.partial(mesh.mover.move, x, shape, source, target)
            return float(_measure(mesh, move, work).median())

        return cls(mesh.grid, timer)

    @classmethod
    def modelled(cls, mesh: Mesh, overhead: float) -> MovePrices:
        """By the cost model, on the group's topology."""

        def layout(split: Split) -> Layout:
            texts = ("R" if c is None else "P" if c == TERM else f"S{c.axis}" for c in split)
            return Layout(mesh.grid.sizes, texts, mesh.ranks)

        def timer(shape: Shape, source: Split, target: Split) -> float:
            moved = plan(shape, "float32", layout(source), layout(target))
            return moved.price(mesh.group.topology, fresh=True).seconds + overhead

        return cls(mesh.grid, timer)

    def _line(
        self, timer: _Timer, dim: int, before: Cut | None, after: Cut | None
    ) -> tuple[float, float]:
        """Seconds, and seconds for each byte that one group has."""
        sizes, points = self._grid.sizes, []
        source, target = (
            self._grid.split(cut if each == dim else Cut(0) for each in range(len(sizes)))
            for cut in (before, after)
        )
        for elements in (_SHORT, _LONG):
            rows = -(-elements // sizes[dim] ** 2)
            groups = self._grid.ranks(each for each in range(len(sizes)) if each != dim)
            seconds = timer((groups, sizes[dim], sizes[dim], rows), source, target)
            points.append((4 * sizes[dim] ** 2 * rows, seconds))
        (few, least), (many, most) = points
        return min(least, most), max(most - least, most / 2) / max(many - few, 1)

    def _seconds(
        self, shape: Shape, itemsize: int, source: Split, target: Split
    ) -> tuple[float, float]:
        """What the cores spend, and what the bytes take between hosts."""
        parts = [0.0, 0.0]
        for step in steps_between(self._grid, source, target):
            for dim, kind, elements in self._collectives(shape, step):
                latency, each_byte = self._lines[dim, kind]
                parts[0] += latency
                parts[dim in self._grid.between_hosts] += each_byte * elements * itemsize
        return parts[0], parts[1]

    def _collectives(self, shape: Shape, step: Step) -> list[tuple[int, str, float]]:
        if step.kind == "slice":
            return []
        others = tuple(None if dim in step.dims else cut for dim, cut in enumerate(step.before))
        elements: float = most_elements(self._grid, shape, others)
        collectives = []
        # An allreduce of several dimensions crosses each with what the faster ones have left.
        for dim in sorted(step.dims, key=lambda dim: dim in self._grid.between_hosts):
            collectives.append((dim, step.kind, elements))
            elements /= self._grid.sizes[dim]
        return collectives
