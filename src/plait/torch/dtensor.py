"""Resharding of DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from plait.errors import UsageError
from plait.runtime.group import Group
from plait.sharding import Layout, reshard
from plait.torch.backend.process_group import ProcessGroup

_subgroups: WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], Group]] = WeakKeyDictionary()


def group_of(mesh: DeviceMesh) -> tuple[Group, list[int]]:
    """A group of just the mesh's ranks, and the rank in it of each of the mesh's positions."""
    ranks: list[int] = mesh.mesh.flatten().tolist()
    if mesh.get_coordinate() is None:
        raise UsageError(f"rank {dist.get_rank()} is not in the mesh of {ranks}")
    members = tuple(sorted(ranks))
    owner = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    if not (isinstance(owner, ProcessGroup) and owner.is_plait):
        raise UsageError('the mesh must run on plait: call init_process_group("plait") first')
    if owner.size() == len(ranks):
        return owner.group, [dist.get_group_rank(owner, rank) for rank in ranks]
    known = _subgroups.setdefault(owner, {})
    if members not in known:
        known[members] = owner.group.subgroup(members)
    return known[members], [members.index(rank) for rank in ranks]


def redistribute(dtensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """As `DTensor.redistribute` on the same mesh, in one exchange. It is differentiable."""
    if not isinstance(dtensor, DTensor):
        raise UsageError(f"expected a DTensor, not {type(dtensor).__name__}")
    wanted = tuple(
        Shard(each.dim + dtensor.ndim)
        if type(each) is Shard and -dtensor.ndim <= each.dim < 0
        else each
        for each in placements
    )
    result: DTensor = _Redistribute.apply(dtensor, wanted)  # type: ignore[no-untyped-call]
    return result


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dtensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
        mesh, spec = dtensor.device_mesh, dtensor._spec
        context.placements = dtensor.placements
        is_strided = any(type(each).__name__ == "_StridedShard" for each in spec.placements)
        if not is_strided and not spec.is_default_device_order(spec.shard_order):
            raise UsageError("the DTensor has a shard order of its own, which plait does not take")
        group, ranks = group_of(mesh)
        source, target = (Layout(mesh.shape, each, ranks) for each in (spec.placements, placements))
        local = reshard(group, dtensor._local_tensor.detach(), dtensor.shape, source, target)
        return as_dtensor(local, mesh, placements, dtensor.shape)

    @staticmethod
    def backward(context: Any, *gradients: DTensor) -> tuple[DTensor, None]:
        [gradient] = gradients
        placements = (
            Replicate() if before.is_partial() and now != before else before
            for before, now in zip(context.placements, gradient.placements, strict=True)
        )
        return redistribute(gradient, tuple(placements)), None


def as_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
