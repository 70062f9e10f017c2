"""Torch's collectives in terms of a `Group`'s.

Each takes the arguments of torch's method, then the timeout and whether to detach. Detached, it
returns what to wait for. A list of tensors is one flat array to a group, so nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from plait.errors import UsageError
from plait.group import Group
from plait.torch.backend import reductions, sparse
from plait.torch.backend.batch import start_each

Tensors: TypeAlias = Sequence[Tensor]
Limit: TypeAlias = float | None
Item = TypeVar("Item")


def only(items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise UsageError(f"expected one tensor a rank in each list, but a list has {len(items)}")
    return items[0]


def _counts(tensors: Tensors, size: int) -> list[int]:
    if len(tensors) != size:
        raise UsageError(f"the list has {len(tensors)} tensors, but the group has {size} ranks")
    return [tensor.numel() for tensor in tensors]


def _all_like(lists: Sequence[Tensors], own: Tensor, size: int) -> Tensors:
    """The root's list in a gather or a scatter. The other ranks cannot know uneven counts."""
    tensors = only(lists)
    if (counts := _counts(tensors, size)) != [own.numel()] * size:
        raise UsageError(f"each tensor of the list must have {own.numel()} elements, not {counts}")
    return tensors


def allreduce(group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool) -> Any:
    tensor = only(tensors)
    if tensor.is_sparse:
        return sparse.allreduce(group, tensor, opts.reduceOp, limit)
    return reductions.run(group.allreduce, tensor, None, opts.reduceOp, limit, detach)


def adasum(group: Group, tensors: Any, op: str, opts: Any, limit: Limit, detach: bool) -> Any:
    return group.allreduce(tensors, op=op, timeout=limit, async_op=detach)


def allreduce_coalesced(
    group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    by_dtype: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)

    def start(group: Group, fused: Tensors, detach: bool) -> Any:
        return reductions.run(group.allreduce, fused, None, opts.reduceOp, limit, detach)

    return start_each(group, "allreduce", start, [(fused,) for fused in by_dtype.values()], detach)


def reduce(group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool) -> Any:
    return reductions.run(
        group.reduce, only(tensors), None, opts.reduceOp, limit, detach, root=opts.rootRank
    )


def broadcast(group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool) -> Any:
    return group.broadcast(only(tensors), root=opts.rootRank, timeout=limit, async_op=detach)


def allgather(
    group: Group, outs: Sequence[Tensors], xs: Tensors, _opts: Any, limit: Limit, detach: bool
) -> Any:
    counts = _counts(only(outs), group.size)
    return group.allgather([only(xs)], out=outs[0], counts=counts, timeout=limit, async_op=detach)


def all_gather_single(
    group: Group, out: Tensor, x: Tensor, _opts: Any, limit: Limit, detach: bool
) -> Any:
    return group.allgather(x, out=out, timeout=limit, async_op=detach)


def all_gather_single_coalesced(
    group: Group, outs: Tensors, xs: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    rows = [(out, x, opts, limit) for out, x in _pairs(outs, xs)]
    return start_each(group, "allgather", all_gather_single, rows, detach)


def allgather_coalesced(
    group: Group, by_rank: Sequence[Tensors], xs: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    if len(by_rank) != group.size or any(len(outs) != len(xs) for outs in by_rank):
        raise UsageError(f"expected {group.size} output lists of {len(xs)} tensors each")
    rows = [([outs], [x], opts, limit) for *outs, x in zip(*by_rank, xs, strict=True)]
    return start_each(group, "allgather", allgather, rows, detach)


def gather(
    group: Group, outs: Sequence[Tensors], xs: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    x, root = only(xs), opts.rootRank
    out = _all_like(outs, x, group.size) if group.rank == root else None
    return group.gather([x], out=out, root=root, timeout=limit, async_op=detach)


def scatter(
    group: Group, outs: Tensors, xs: Sequence[Tensors], opts: Any, limit: Limit, detach: bool
) -> Any:
    out, root = only(outs), opts.rootRank
    x = _all_like(xs, out, group.size) if group.rank == root else None
    return group.scatter(x, out=out, root=root, timeout=limit, async_op=detach)


def reduce_scatter(
    group: Group, outs: Tensors, xs: Sequence[Tensors], opts: Any, limit: Limit, detach: bool
) -> Any:
    counts = _counts(only(xs), group.size)
    return reductions.run(
        group.reduce_scatter, xs[0], only(outs), opts.reduceOp, limit, detach, counts=counts
    )


def reduce_scatter_single(
    group: Group, out: Tensor, x: Tensor, opts: Any, limit: Limit, detach: bool
) -> Any:
    # Torch cuts the flattened input, whatever the length of axis 0.
    source = x if x.ndim and x.shape[0] % group.size == 0 else [x]
    return reductions.run(group.reduce_scatter, source, out, opts.reduceOp, limit, detach)


def reduce_scatter_single_coalesced(
    group: Group, outs: Tensors, xs: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    rows = [(out, x, opts, limit) for out, x in _pairs(outs, xs)]
    return start_each(group, "reduce_scatter", reduce_scatter_single, rows, detach)


def _pairs(outs: Tensors, xs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outs) != len(xs):
        raise UsageError(f"there are {len(outs)} outputs for {len(xs)} inputs")
    return list(zip(outs, xs, strict=True))


def alltoall(
    group: Group, outs: Tensors, xs: Tensors, _opts: Any, limit: Limit, detach: bool
) -> Any:
    sent, received = _counts(xs, group.size), _counts(outs, group.size)
    return group.alltoall(
        xs, out=outs, send_counts=sent, recv_counts=received, timeout=limit, async_op=detach
    )


def all_to_all_single(
    group: Group,
    out: Tensor,
    x: Tensor,
    out_splits: Sequence[int],
    in_splits: Sequence[int],
    _opts: Any,
    limit: Limit,
    detach: bool,
) -> Any:
    if not len(out_splits) and not len(in_splits):
        return group.alltoall(x, out=out, timeout=limit, async_op=detach)
    shape, out_shape = x.shape or (1,), out.shape or (1,)
    sent = _shares(shape[0], in_splits, "input", group.size)
    received = _shares(out_shape[0], out_splits, "output", group.size)
    source: Tensor | Tensors = x
    if shape[1:] != out_shape[1:]:  # the two sides' rows differ, so count elements
        source, sent = [x], [share * math.prod(shape[1:]) for share in sent]
        received = [share * math.prod(out_shape[1:]) for share in received]
    return group.alltoall(
        source, out=out, send_counts=sent, recv_counts=received, timeout=limit, async_op=detach
    )


def _shares(rows: int, splits: Sequence[int], side: str, size: int) -> Sequence[int]:
    """The rows for each rank. If `splits` is empty, they are equal."""
    shares = splits if len(splits) else [rows // size] * size
    if len(shares) != size or sum(shares) != rows:
        raise UsageError(
            f"{side}_split_sizes={list(splits)} does not share the {rows} rows of the {side} "
            f"among {size} ranks"
        )
    return shares


def barrier(group: Group, _opts: Any, limit: Limit, detach: bool) -> Any:
    return group.barrier(timeout=limit, async_op=detach)
