"""How a tensor lies over a mesh, and the steps from one such split to another."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plait.sharding.layout import Shape


class Cut(NamedTuple):
    """What one dimension of the mesh does to a tensor, unless it replicates it."""

    axis: int
    blocks: int = 0
    """0 if all ranks get as much. Else the axis has so many equal blocks, dealt as by `Shard`.

    So a batch of 5 keeps its cut when a view merges it with the next axis.
    """


TERM = Cut(-1)
"""Each rank holds a term of a sum."""

Split = tuple[Cut | None, ...]
"""One for each dimension of the mesh. They cut in order, each what the one before has left."""


class Need(NamedTuple):
    """The split in which an operator takes a tensor, and that in which it gives its gradient."""

    split: Split
    gradient: Split


class Step(NamedTuple):
    """One collective, within each group of the ranks that differ only along `dims`."""

    dims: tuple[int, ...]
    before: Split
    after: Split

    @property
    def kind(self) -> str:
        return _kind(self.before[self.dims[0]], self.after[self.dims[0]])


# Steps that shrink the tensor come first.
KINDS = ("slice", "reduce_scatter", "alltoall", "allreduce", "allgather")


def _kind(before: Cut | None, after: Cut | None) -> str:
    if before == TERM:
        return "reduce_scatter" if after else "allreduce"
    return "slice" if before is None else "alltoall" if after else "allgather"


def gradient_of(split: Split) -> Split:
    """Each term of a sum has the sum's gradient."""
    return tuple(None if cut == TERM else cut for cut in split)


def dims_cutting(split: Sequence[Cut | None], axis: int) -> list[int]:
    return [dim for dim, cut in enumerate(split) if cut and cut.axis == axis]


class Grid(NamedTuple):
    """A mesh without its ranks."""

    sizes: Shape
    between_hosts: frozenset[int] = frozenset()
    """The dimensions along which ranks are on different hosts."""

    @property
    def whole(self) -> Split:
        return (None,) * len(self.sizes)

    def ranks(self, dims: Iterable[int]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def split(self, cuts: Iterable[Cut | None]) -> Split:
        """Leaves out the blocks that the ranks divide, so that equal splits compare equal."""
        split: list[Cut | None] = []
        for dim, cut in enumerate(cuts):
            if cut and cut.blocks % self.ranks([*dims_cutting(split, cut.axis), dim]) == 0:
                cut = Cut(cut.axis)
            split.append(cut if self.sizes[dim] > 1 else None)
        return tuple(split)

    def sharded(self, shape: Sequence[int], axes: Iterable[int | None]) -> Split:
        """The split of a DTensor that has these axes in its `Shard`s."""
        return self.split(None if axis is None else Cut(axis, shape[axis]) for axis in axes)

    def extent(self, length: int, axis: int, split: Split, place: Sequence[int]) -> range:
        """The indices along `axis` that the rank at `place` holds."""
        held = range(length)
        for ranks, index, cut in zip(self.sizes, place, split, strict=True):
            if cut and cut.axis == axis:
                unit = length // cut.blocks if cut.blocks else 1
                chunk = -(-len(held) // (unit * ranks)) * unit
                held = held[index * chunk : (index + 1) * chunk]
        return held

    def local_shape(self, shape: Sequence[int], split: Split, place: Sequence[int]) -> Shape:
        return tuple(len(self.extent(n, axis, split, place)) for axis, n in enumerate(shape))


@functools.lru_cache(maxsize=1 << 16)
def most_elements(grid: Grid, shape: Shape, split: Split) -> int:
    """The first rank holds the most."""
    return math.prod(grid.local_shape(shape, split, [0] * len(split)))


@functools.lru_cache(maxsize=1 << 16)
def steps_between(grid: Grid, source: Split, target: Split) -> tuple[Step, ...]:
    steps, state = [], source
    while unsettled := [dim for dim in range(len(state)) if not _is_settled(state, target, dim)]:
        if direct := [dim for dim in unsettled if _is_direct(state, target, dim)]:
            first = min(direct, key=lambda dim: _urgency(grid, state[dim], target[dim], dim))
            kinds = {dim: _kind(state[dim], target[dim]) for dim in direct}
            # One allreduce of several dimensions can cross the slow link less often.
            sums = [dim for dim in direct if kinds[dim] == kinds[first] == "allreduce"]
            changes = {dim: target[dim] for dim in sums or [first]}
        else:
            changes = {max(dim for dim in unsettled if state[dim] not in (None, TERM)): None}
        after = tuple(changes.get(dim, cut) for dim, cut in enumerate(state))
        steps.append(Step(tuple(changes), state, after))
        state = after
    return tuple(steps)


def is_exchange(grid: Grid, source: Split, target: Split) -> bool:
    """Else each rank has its part already, and takes a view."""
    return any(step.kind != "slice" for step in steps_between(grid, source, target))


def _urgency(grid: Grid, before: Cut | None, after: Cut | None, dim: int) -> tuple[int, bool]:
    """The slow link is crossed while the tensor is smallest."""
    kind = _kind(before, after)
    return KINDS.index(kind), (dim in grid.between_hosts) != (kind == "allgather")


def _outer_cuts(split: Split, dim: int, axis: int) -> list[tuple[int, Cut | None]]:
    return [(outer, split[outer]) for outer in dims_cutting(split[:dim], axis)]


def _is_settled(state: Split, target: Split, dim: int) -> bool:
    if (cut := state[dim]) != target[dim]:
        return False
    return cut is None or _outer_cuts(state, dim, cut.axis) == _outer_cuts(target, dim, cut.axis)


def _is_direct(state: Split, target: Split, dim: int) -> bool:
    """Only the innermost cut of an axis can be made or undone."""
    before, after = state[dim], target[dim]
    axes = [cut.axis for cut in (before, after) if cut and cut != TERM]
    if len(set(axes)) < len(axes) or any(dims_cutting(state[dim + 1 :], axis) for axis in axes):
        return False
    return not after or _outer_cuts(state, dim, after.axis) == _outer_cuts(target, dim, after.axis)
