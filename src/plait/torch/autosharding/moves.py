"""Moves a rank's part of a tensor from one split to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from plait.errors import UsageError
from plait.runtime.group import Group
from plait.sharding import Layout, Partial, Replicate, Shard, reshard
from plait.sharding.layout import Shape
from plait.torch.autosharding.splits import (
    TERM,
    Cut,
    Grid,
    Need,
    Split,
    Step,
    gradient_of,
    steps_between,
)
from plait.torch.dtensor import group_of


class Mover:
    """It has groups of its own, so its collectives are in no order with anyone else's."""

    def __init__(self, group: Group, ranks: np.ndarray[Any, Any], grid: Grid) -> None:
        self.grid = grid
        self.place: Shape = tuple(np.argwhere(ranks == group.rank)[0].tolist())
        self._ranks, self._all = ranks, group.subgroup(range(group.size))
        self._groups: dict[tuple[int, ...], Group] = {}

    def group(self, dims: Sequence[int]) -> Group:
        """Of the ranks that differ from this one only along `dims`."""
        if (key := tuple(dims)) not in self._groups:
            line = [slice(None) if dim in key else index for dim, index in enumerate(self.place)]
            self._groups[key] = self._all.subgroup(self._ranks[tuple(line)].ravel().tolist())
        return self._groups[key]

    def move(
        self, x: Tensor, shape: Shape, source: Split, target: Split, *, is_spare: bool = False
    ) -> Tensor:
        """`shape` is the whole tensor's. A spare `x` may be overwritten."""
        x = x.detach()
        for step in steps_between(self.grid, source, target):
            x = self._step(x, shape, step, is_spare)
            is_spare |= step.kind != "slice"
        # Autograd forbids changing a view that a Function has returned.
        return x.detach()

    def _step(self, x: Tensor, shape: Shape, step: Step, is_spare: bool) -> Tensor:
        dim, kind = step.dims[0], step.kind
        before, after = step.before[dim], step.after[dim]
        if kind == "allreduce":
            out = None if is_spare else torch.empty_like(x)
            total: Tensor = self.group(step.dims).allreduce(x, out=out)
            return total
        if kind == "slice" and after:
            held, kept = (
                self.grid.extent(shape[after.axis], after.axis, split, self.place)
                for split in (step.before, step.after)
            )
            return x.narrow(after.axis, kept.start - held.start if kept else 0, len(kept))
        others = (*step.before[:dim], None, *step.before[dim + 1 :])
        units = {
            cut.axis: shape[cut.axis] // cut.blocks for cut in (before, after) if cut and cut.blocks
        }

        def in_blocks(local: Sequence[int]) -> list[int]:
            """Each axis as two: its blocks, and their length."""
            pairs = ((n // units.get(axis, 1), units.get(axis, 1)) for axis, n in enumerate(local))
            return [n for pair in pairs for n in pair]

        group = self.group(step.dims)
        moved: Tensor = reshard(
            group,
            x.view(in_blocks(x.shape)),
            in_blocks(self.grid.local_shape(shape, others, self.place)),
            _layout(group.size, before),
            _layout(group.size, after),
        )
        return moved.view(self.grid.local_shape(shape, step.after, self.place))

    def take(self, x: Tensor, shape: Shape, source: Split, need: Need) -> Tensor:
        """A move that backward undoes."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x if source == need.split else self.move(x, shape, source, need.split)
        if source == need.split == need.gradient:
            return x
        moved: Tensor = _Move.apply(x, self, shape, source, need)  # type: ignore[no-untyped-call]
        return moved


def _layout(ranks: int, cut: Cut | None) -> Layout:
    placement = Replicate() if cut is None else Partial() if cut == TERM else Shard(2 * cut.axis)
    return Layout(ranks, [placement])


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, mover: Mover, shape: Shape, source: Split, need: Need
    ) -> Tensor:
        context.mover, context.back = mover, (shape, need.gradient, gradient_of(source))
        return mover.move(x, shape, source, need.split)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return context.mover.move(*gradients, *context.back), None, None, None, None


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UsageError("a sharded module has no second derivative, so it takes no create_graph")


class Mesh:
    """A `DeviceMesh` with the groups that move tensors over it. `mesh_of` makes it."""

    def __init__(self, device_mesh: DeviceMesh, group: Group, ranks: list[int]) -> None:
        self.device_mesh, self.ranks = device_mesh, ranks
        """The rank in `group` of each position."""
        self.group = group.subgroup(range(group.size))
        placed = np.reshape(ranks, device_mesh.shape)
        hosts = np.array(group.topology.hosts)[placed]
        crossing = frozenset(dim for dim in range(hosts.ndim) if np.diff(hosts, axis=dim).any())
        self.grid = Grid(placed.shape, crossing)
        self.mover = Mover(group, placed, self.grid)
        self.overlaps = bool(self.group.allreduce(int(_gains_by_overlap(group)), op="min"))
        """Whether weights and their gradients move while the ranks compute."""
        self._background = Mover(group, placed, self.grid)
        self._thread = ThreadPoolExecutor(1, "plait-weights")

    def __deepcopy__(self, _: object) -> Mesh:
        return self

    def start(self, task: Callable[[Mover], Tensor]) -> Future[Tensor]:
        """Tasks run in order, on another thread."""
        return self._thread.submit(task, self._background)


def _gains_by_overlap(group: Group) -> bool:
    """Within a host, moving is copying, which takes a core."""
    topology = group.topology
    machine = topology.machines[group.rank]
    busy = topology.machines.count(machine) * torch.get_num_threads()
    return topology.host_count > 1 or topology.cores[machine] > busy


_meshes: WeakKeyDictionary[Group, dict[DeviceMesh, Mesh]] = WeakKeyDictionary()


def mesh_of(device_mesh: DeviceMesh) -> Mesh:
    """All its ranks call it."""
    if not isinstance(device_mesh, DeviceMesh):
        raise UsageError(f"expected a DeviceMesh, not {device_mesh!r}")
    group, ranks = group_of(device_mesh)
    known = _meshes.setdefault(group, {})
    if device_mesh not in known:
        known[device_mesh] = Mesh(device_mesh, group, ranks)
    return known[device_mesh]
