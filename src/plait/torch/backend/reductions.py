"""Torch's reduction operators, and its dtypes that the engine moves but does not reduce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from plait.errors import UsageError

Data: TypeAlias = Tensor | Sequence[Tensor]

_PREMULTIPLIED = ReduceOp.RedOpType.__members__["PREMUL_SUM"].value
_PLAIN_OPERATORS = {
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
    if number not in _PLAIN_OPERATORS:
        raise UsageError(f"plait has no operator {reduce_op.op}")
    return _PLAIN_OPERATORS[number], None


def run(
    call: Callable[..., Any],
    x: Data,
    out: Data | None,
    reduce_op: Any,
    limit: float | None,
    detach: bool,
    **options: Any,
) -> Any:
    """Make one of a group's reducing calls. Without `out` it is in place."""
    op = _PLAIN_OPERATORS.get(reduce_op.op.value)
    dtype = (x if isinstance(x, Tensor) else x[0]).dtype
    if op and dtype not in _WIDER and not options:
        return call(x, op=op, out=out, timeout=limit, async_op=detach)

    op, factor = operator_of(reduce_op)
    target = x if out is None else out
    if dtype not in _WIDER:
        if factor is not None:
            x, out = _each(x, lambda tensor: scaled(tensor, factor)), target
        return call(x, op=op, out=out, timeout=limit, async_op=detach, **options)

    # Narrowing needs Python, so the call blocks: then no result depends on somebody's waiting.
    if (other := _listed(target)[0].dtype) != dtype:
        raise UsageError(f"the output has dtype {other}, but the input has {dtype}")
    source = _each(x, lambda tensor: scaled(tensor.detach().to(_WIDER[dtype]), factor))
    wide = _each(target, lambda tensor: torch.empty_like(tensor, dtype=_WIDER[dtype]))
    if call(source, op=op, out=wide, timeout=limit, **options) is not None:
        for narrow, result in zip(_listed(target), _listed(wide), strict=True):
            overwrite(narrow, result)
    return None


def scaled(tensor: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None:
        return tensor
    if not tensor.is_floating_point() and not tensor.is_complex():
        raise UsageError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
    return tensor.detach() * float(factor)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Also if it is a parameter, or was made in inference mode."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _each(data: Data, change: Callable[[Tensor], Tensor]) -> Data:
    return change(data) if isinstance(data, Tensor) else [change(tensor) for tensor in data]


def _listed(data: Data) -> Sequence[Tensor]:
    return [data] if isinstance(data, Tensor) else data
