"""Torch's collectives in terms of a `Group`'s.

Each takes the arguments of torch's method, then the timeout and whether to detach. Detached, it
returns what to wait for. A list of tensors is one flat array to a group, so nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from plait.calls import blocks, options
from plait.errors import UsageError
from plait.runtime.group import _NO_OP, Group
from plait.torch.backend import buffers, reductions, shapes, sparse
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
    return _allreduce(group, tensor, tensor.dtype, opts.reduceOp, limit, detach)


def _allreduce(
    group: Group, x: Tensor | Tensors, dtype: Any, reduce_op: Any, limit: Limit, detach: bool
) -> Any:
    if op := reductions.plain_operator(reduce_op, dtype):
        return group.allreduce(x, op=op, timeout=limit, async_op=detach)
    return reductions.run(group, "allreduce", blocks.whole(x, None), reduce_op, limit, detach)


def adasum(group: Group, tensors: Any, op: str, opts: Any, limit: Limit, detach: bool) -> Any:
    return group.allreduce(tensors, op=op, timeout=limit, async_op=detach)


def allreduce_coalesced(
    group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool
) -> Any:
    by_dtype: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)

    rows = [(fused, dtype, opts.reduceOp, limit) for dtype, fused in by_dtype.items()]
    return start_each(group, "allreduce", _allreduce, rows, detach)


def reduce(group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool) -> Any:
    root = options.rank(opts.rootRank, "root", group.size)
    data = blocks.whole(only(tensors), None, has_output=group.rank == root)
    return reductions.run(group, "reduce", data, opts.reduceOp, limit, detach, root)


def broadcast(group: Group, tensors: Tensors, opts: Any, limit: Limit, detach: bool) -> Any:
    return group.broadcast(only(tensors), root=opts.rootRank, timeout=limit, async_op=detach)


def allgather(
    group: Group, outs: Sequence[Tensors], xs: Tensors, _opts: Any, limit: Limit, detach: bool
) -> Any:
    x, counts = only(xs), _counts(only(outs), group.size)
    data = blocks.gathered([x], outs[0], counts, False, group.rank, group.size)
    assert data.target is not None
    shapes.compare_list(data, x, data.target, group.rank)
    return group._run("allgather", data, _NO_OP, 0, None, limit, detach)


def all_gather_single(
    group: Group, out: Tensor, x: Tensor, _opts: Any, limit: Limit, detach: bool
) -> Any:
    buffers.watch_fsdp()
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
    x, root = only(xs), options.rank(opts.rootRank, "root", group.size)
    is_root = group.rank == root
    out = _all_like(outs, x, group.size) if is_root else []
    data = blocks.gathered([x], out, None, False, group.rank, group.size, has_output=is_root)
    data.shape = shapes.common([x, *out])
    return group._run("gather", data, _NO_OP, root, None, limit, detach)


def gather_single(
    group: Group, out: Tensor, x: Tensor, opts: Any, limit: Limit, detach: bool
) -> Any:
    root = opts.rootRank
    into = out if group.rank == root else None
    return group.gather(x, root=root, out=into, timeout=limit, async_op=detach)


def scatter(
    group: Group, outs: Tensors, xs: Sequence[Tensors], opts: Any, limit: Limit, detach: bool
) -> Any:
    out, root = only(outs), options.rank(opts.rootRank, "root", group.size)
    if group.rank == root:
        x = _all_like(xs, out, group.size)
        data = blocks.scattered(x, out, None, group.rank, group.size)
    else:
        x, data = [], blocks.dealt_to(out, None, group.rank, group.size)
    data.shape = shapes.common([out, *x])
    return group._run("scatter", data, _NO_OP, root, None, limit, detach)


def reduce_scatter(
    group: Group, outs: Tensors, xs: Sequence[Tensors], opts: Any, limit: Limit, detach: bool
) -> Any:
    out, counts = only(outs), _counts(only(xs), group.size)
    data = blocks.scattered(xs[0], out, counts, group.rank, group.size)
    assert data.source is not None
    shapes.compare_list(data, out, data.source, group.rank)
    return reductions.run(group, "reduce_scatter", data, opts.reduceOp, limit, detach)


def reduce_scatter_single(
    group: Group, out: Tensor, x: Tensor, opts: Any, limit: Limit, detach: bool
) -> Any:
    x = shapes.concatenated(x, group.size)
    # Torch cuts the flattened input, whatever the length of axis 0.
    source = x if x.ndim and x.shape[0] % group.size == 0 else [x]
    if op := reductions.plain_operator(opts.reduceOp, x.dtype):
        return group.reduce_scatter(source, op=op, out=out, timeout=limit, async_op=detach)
    data = blocks.scattered(source, out, None, group.rank, group.size)
    return reductions.run(group, "reduce_scatter", data, opts.reduceOp, limit, detach)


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
    data = blocks.exchanged(xs, outs, sent, received, group.rank, group.size)
    shapes.common([xs[group.rank], outs[group.rank]])
    data.shape = shapes.of_rows([*xs, *outs])
    return group._run("alltoall", data, _NO_OP, 0, None, limit, detach)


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
        x = shapes.concatenated(x, group.size)
        return group.alltoall(x, out=out, timeout=limit, async_op=detach)
    shape, out_shape = shapes.of(x, "the input") or (1,), shapes.of(out, "the output") or (1,)
    sent = _shares(shape[0], in_splits, "input", group.size)
    received = _shares(out_shape[0], out_splits, "output", group.size)
    source: Tensor | Tensors = x
    if math.prod(shape[1:]) != math.prod(out_shape[1:]):  # so the counts cannot be in rows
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
