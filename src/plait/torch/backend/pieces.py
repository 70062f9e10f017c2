"""Long calls in pieces, so that one piece is transferred while others leave and reach a device.

A rank with a tensor on the CPU may meet one with a tensor on a GPU. So if any rank of a group has
an accelerator, all of them cut such calls alike, wherever their tensors lie.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.calls import blocks, options
from plait.errors import UsageError
from plait.runtime.group import _NO_OP, Group
from plait.torch.backend import calls, reductions, shapes
from plait.torch.backend.batch import Batch, Pending
from plait.torch.backend.devices import HostCopies
from plait.torch.backend.staging import Staged

PIECE_BYTES = 4 << 20
"""Of a call's longer tensor. A call with less than two pieces is not cut."""


class _Form(NamedTuple):
    collective: str
    input_has_block_a_rank: bool = False
    output_has_block_a_rank: bool = False


_FORMS: dict[Callable[..., Any], _Form] = {
    calls.allreduce: _Form("allreduce"),
    calls.broadcast: _Form("broadcast"),
    calls.all_gather_single: _Form("allgather", output_has_block_a_rank=True),
    calls.reduce_scatter_single: _Form("reduce_scatter", input_has_block_a_rank=True),
    calls.all_to_all_single: _Form("alltoall", True, True),
}


def may_cut(out: Tensor, x: Tensor) -> bool:
    return x.layout is torch.strided and max(x.nbytes, out.nbytes) >= 2 * PIECE_BYTES


def start(
    group: Group, call: Callable[..., Any], args: Sequence[Any], limit: float | None
) -> Pending | None:
    """Start a call of `calls` with torch's arguments, or return None if it is not to be cut."""
    if (form := _FORMS.get(call)) is None or any(map(len, args[2:-1])):  # uneven splits
        return None
    out, x = args[:2] if len(args) > 2 else [calls.only(args[0])] * 2
    if not may_cut(out, x):
        return None
    rows, out_rows = (group.size if many else 1 for many in form[1:])
    if x.numel() % rows or x.numel() * out_rows != out.numel() * rows or x.dtype != out.dtype:
        raise UsageError(
            f"the output, {out.numel()} of {out.dtype}, does not fit the input, {x.numel()} of "
            f"{x.dtype}, in a {form.collective} of {group.size} ranks"
        )
    opts = args[-1]
    root = options.rank(opts.rootRank, "root", group.size) if call is calls.broadcast else 0
    reads = call is not calls.broadcast or group.rank == root
    writes = call is not calls.broadcast or group.rank != root

    source = x.detach().resolve_conj().resolve_neg().contiguous()
    target = source if out is x else out.detach().contiguous()
    width = max(PIECE_BYTES // max(rows, out_rows) // x.element_size(), 1)
    inputs = source.view(rows, -1).split(width, 1)
    outputs = inputs if out is x else target.view(out_rows, -1).split(width, 1)
    run = functools.partial(_run, group, form, x if rows == 1 else shapes.concatenated(x, rows))
    copies = [
        HostCopies(piece if reads else [], out_piece if writes else [])
        for piece, out_piece in zip(inputs, outputs, strict=True)
    ]
    requests = [
        each.run(functools.partial(run, opts, root, limit), pair, True)
        for each, pair in zip(copies, zip(inputs, outputs, strict=True), strict=True)
    ]
    # Ranks that disagree may differ in their number of pieces, and would be out of step for good.
    batch = Batch(requests, on_failure=group.abort)
    if not writes or target.data_ptr() == out.data_ptr():
        return batch
    return Staged(batch, functools.partial(_write, out, target))


def _run(
    group: Group,
    form: _Form,
    whole: Tensor,
    opts: Any,
    root: int,
    limit: float | None,
    x: Tensor,
    out: Tensor,
) -> Any:
    name, place = form.collective, (group.rank, group.size)
    if name == "allgather":
        data = blocks.gathered(x, out, None, False, *place)
    elif name == "reduce_scatter":
        data = blocks.scattered(x, out, None, *place)
    elif name == "alltoall":
        data = blocks.exchanged(x, out, None, None, *place)
    elif name == "broadcast":
        data = (
            blocks.spread(x, None) if group.rank == root else blocks.whole(x, None, has_input=False)
        )
    else:
        data = blocks.whole(x, None)
    data.shape = shapes.common([whole])
    data.detail = f"count={whole.numel()}, in pieces"
    data.detail_hash = zlib.crc32(data.detail.encode())
    if hasattr(opts, "reduceOp"):
        return reductions.run(group, name, data, opts.reduceOp, limit, True)
    return group._run(name, data, _NO_OP, root, None, limit, True)


def _write(out: Tensor, result: Tensor) -> None:
    with torch.inference_mode():
        out.data.copy_(result.view(out.shape))
    if not out.is_cpu:
        torch.get_device_module(out.device).current_stream(out.device).synchronize()
