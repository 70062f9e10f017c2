"""Resharding of DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _MaskPartial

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
    """As `DTensor.redistribute` on the same mesh, in one exchange. It is differentiable.

    It also takes the terms that torch's norms and embeddings give, and any shard order.
    """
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
        context.placements = dtensor.placements
        local, source = _with_masks_applied(dtensor)
        # A mask fits only the part that it was made for, so a sum that stays is a plain one.
        kept = zip(dtensor.placements, source, placements, strict=False)
        target = [now if wanted == before else wanted for before, now, wanted in kept]
        target += placements[len(target) :]
        moved = _moved(dtensor, local, source, target)
        return as_dtensor(moved, dtensor.device_mesh, target, dtensor.shape)

    @staticmethod
    def backward(context: Any, *gradients: DTensor) -> tuple[DTensor, None]:
        [gradient] = gradients
        placements = (
            Replicate() if before.is_partial() and now != before else before
            for before, now in zip(context.placements, gradient.placements, strict=True)
        )
        return redistribute(gradient, tuple(placements)), None


def _with_masks_applied(dtensor: DTensor) -> tuple[Tensor, list[Placement]]:
    """An embedding whose table is split by rows gives terms in which other ranks' rows are junk.

    As in torch, those become zero in place, and the mask is then free for the next lookup.
    """
    local, placements = dtensor._local_tensor, list(dtensor.placements)
    local = (local.wait() if isinstance(local, AsyncCollectiveTensor) else local).detach()
    for dim, each in enumerate(placements):
        if isinstance(each, _MaskPartial):
            if each.mask_buffer.data is not None and not hasattr(dtensor, "_plait_is_masked"):
                local[_own_mask(each.mask_buffer.data, local, dtensor)] = 0
                each.mask_buffer.release_mask()
            placements[dim] = Partial(each.reduce_op)
    vars(dtensor)["_plait_is_masked"] = True
    return local, placements


def _own_mask(mask: Tensor, local: Tensor, dtensor: DTensor) -> Tensor:
    """torch may make a mask before the mesh's later dimensions have cut the indices."""
    for dim, each in enumerate(dtensor.placements):
        if (
            isinstance(each, Shard)
            and each.dim < mask.ndim
            and mask.shape[each.dim] > local.shape[each.dim]
        ):
            chunk = -(-mask.shape[each.dim] // dtensor.device_mesh.size(dim))
            start = chunk * dtensor.device_mesh.get_local_rank(dim)
            mask = mask[(slice(None),) * each.dim + (slice(start, start + chunk),)]
    return mask


def _moved(
    dtensor: DTensor, local: Tensor, source: Sequence[Placement], target: Sequence[Placement]
) -> Tensor:
    mesh, order = dtensor.device_mesh, _cutting_order(dtensor)
    group, ranks = group_of(mesh)

    def move(x: Tensor, before: Layout, after: Sequence[Placement]) -> Tensor:
        result: Tensor = reshard(group, x, dtensor.shape, before, Layout(mesh.shape, after, ranks))
        return result

    def in_order(placements: Sequence[Placement]) -> Layout:
        placed = np.reshape(ranks, mesh.shape).transpose(order)
        return Layout(placed.shape, [placements[dim] for dim in order], placed.ravel().tolist())

    pairs = list(zip(source, target, strict=False))
    plain = [Partial() if isinstance(each, _NormPartial) else each for each in source]
    wanted = [plain[dim] if old == new else new for dim, (old, new) in enumerate(pairs)]
    wanted += target[len(wanted) :]
    powers = {old.norm_type for old, new in pairs if isinstance(old, _NormPartial) and old != new}
    if not powers:
        return move(local, in_order(plain), wanted)
    [power, *_] = powers
    if any(old.is_partial() and old not in (new, _NormPartial(power)) for old, new in pairs):
        raise UsageError(
            f"the order of reducing {tuple(source)} matters: reduce one kind at a time"
        )
    # The terms are norms. Their powers would overflow in half precision.
    wide = local.to(torch.promote_types(local.dtype, torch.float32))
    return (move(wide**power, in_order(plain), wanted) ** (1 / power)).to(local.dtype)


def _cutting_order(dtensor: DTensor) -> list[int]:
    """Of the mesh's dimensions. A strided shard says it in a way that `Layout` follows itself."""
    spec, dims = dtensor._spec, range(dtensor.device_mesh.ndim)
    is_strided = any(type(each).__name__ == "_StridedShard" for each in spec.placements)
    if is_strided or spec.is_default_device_order(spec.shard_order):
        return list(dims)
    return list(dict.fromkeys([*(d for entry in spec.shard_order for d in entry.mesh_dims), *dims]))


def as_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
