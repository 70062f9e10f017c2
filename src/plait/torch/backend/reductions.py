"""Torch's reduction operators, and the reductions that the engine cannot do by itself."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from plait.calls.blocks import Blocks
from plait.calls.operands import Array, Operand
from plait.calls.tensors import as_array
from plait.errors import UsageError
from plait.runtime.group import Group
from plait.torch.backend import averages
from plait.torch.backend.staging import Staged

Data: TypeAlias = Tensor | Sequence[Tensor]

_PREMULTIPLIED = ReduceOp.RedOpType.__members__["PREMUL_SUM"].value
PLAIN_OPERATORS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
_WIDER = {torch.complex32: torch.complex64} | {
    dtype: torch.float32 for name, dtype in vars(torch).items() if name.startswith("float8_")
}


def operator_of(reduce_op: Any) -> tuple[str, Tensor | float | None]:
    """plait's name for the operator, and the factor by which to multiply the input first."""
    number = reduce_op.op.value
    if number == _PREMULTIPLIED:
        return "sum", reduce_op.__getstate__()[1]
    if number not in PLAIN_OPERATORS:
        raise UsageError(f"plait has no operator {reduce_op.op}")
    return PLAIN_OPERATORS[number], None


def plain_operator(reduce_op: Any, dtype: torch.dtype) -> str | None:
    """plait's name for the operator, if a group's own call does all that torch asks."""
    op = PLAIN_OPERATORS.get(reduce_op.op.value)
    return None if dtype in _WIDER or (op == "avg" and not dtype.is_floating_point) else op


def run(
    group: Group,
    name: str,
    data: Blocks,
    reduce_op: Any,
    limit: float | None,
    detach: bool,
    root: int = 0,
) -> Any:
    """Make any reducing call. `data` has the caller's own tensors."""
    assert data.source is not None
    op, factor = operator_of(reduce_op)
    tensors = _listed(data.source.given)
    dtype, numpy_dtype = tensors[0].dtype, data.source.dtype
    label = f"{op} of {dtype}"
    if op == "avg" and numpy_dtype.kind in "iu":
        values = np.concatenate([array.ravel() for array in data.source.arrays])
        terms, op = averages.to_terms(values, group.size), "sum"

        def result_of(sums: Array) -> Array:
            return averages.from_sums(sums, group.size, numpy_dtype)

    elif dtype in _WIDER:
        wide = torch.cat([tensor.detach().to(_WIDER[dtype]).reshape(-1) for tensor in tensors])
        terms = scaled(wide, factor).numpy()[:, None]

        def result_of(sums: Array) -> Array:
            return as_array(torch.from_numpy(sums[:, 0]).to(dtype), "the result", writable=False)

    else:
        if factor is not None:
            data.source = Operand([scaled(each, factor) for each in tensors], "x", writable=False)
            data.in_place = False
        return group._run(name, data, op, root, None, limit, detach)

    staged, sums = _staged(data, terms, label)
    request = group._run(name, staged, op, root, None, limit, detach)
    if (target := data.target) is None:
        return request
    if detach:
        return Staged(request, lambda: _fill(target, result_of(sums)))
    return _fill(target, result_of(sums))


def _staged(data: Blocks, terms: Array, label: str) -> tuple[Blocks, Array]:
    """The same call on `terms`, which has a row for each element, and the rows of its result."""
    width = terms.shape[1]
    source, sums, target = Operand(terms, "x", writable=True), terms, None
    if data.target is data.source:
        target = source
    elif data.target is not None:
        sums = np.zeros((data.target.count, width), terms.dtype)
        target = Operand(sums, "out", writable=True)
    staged = Blocks(source, target, data.count * width)
    staged.in_place, staged.shape = target is source, data.shape
    if data.lengths is not None:
        inputs, outputs = ([length * width for length in side] for side in data.lengths)
        staged.lengths = inputs, outputs
    # The ranks must agree on what they were asked, which the copies no longer show.
    staged.detail = f"{label}, {data.detail or f'count={data.count}'}"
    staged.detail_hash = zlib.crc32(label.encode()) ^ data.detail_hash
    return staged, sums


def _fill(target: Operand, values: Array) -> None:
    now = Operand(target.given, "out", writable=True)  # its memory may have moved meanwhile
    if (now.count, now.dtype) != (target.count, target.dtype):
        raise UsageError("the output tensor was resized while the call was under way")
    start = 0
    for array in now.arrays:
        array[...] = values[start : (start := start + array.size)].reshape(array.shape)


def scaled(tensor: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None:
        return tensor
    if not tensor.is_floating_point() and not tensor.is_complex():
        raise UsageError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
    return tensor.detach() * float(factor)


def _listed(data: Data) -> Sequence[Tensor]:
    return [data] if isinstance(data, Tensor) else data
