"""The shapes that ranks compare in torch's calls. To a group, a list of tensors is one flat array.

As everywhere in plait, axes of length 1 do not count, and a flat tensor matches any shape.

Rows are compared in `all_to_all_single` with split sizes only if a rank's input and output have
rows of one length. Lengths always are.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from plait.calls.blocks import Blocks
from plait.calls.operands import FLAT, ComparedShape, Operand
from plait.errors import UsageError

_ANY_ROWS = -1


def of(tensor: Tensor, name: str) -> tuple[int, ...]:
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise UsageError(f"{name} is a sparse or nested tensor; make it dense first")
    return tensor.shape


def _squeezed(tensor: Tensor) -> tuple[int, ...]:
    return tuple(length for length in tensor.shape if length != 1)


def _distinct(tensors: Sequence[Tensor]) -> set[tuple[int, ...]]:
    return {shape for tensor in tensors if len(shape := _squeezed(tensor)) > 1 and all(shape)}


def common(tensors: Sequence[Tensor]) -> ComparedShape:
    """The shape of tensors that must all match."""
    if len(shapes := _distinct(tensors)) > 1:
        listed = " and ".join(map(str, sorted(shapes)[:2]))
        raise UsageError(f"the call pairs tensors of different shapes: {listed}")
    return shapes.pop() if shapes else FLAT


def compare_list(data: Blocks, own: Tensor, listed: Operand, rank: int) -> None:
    """For a call in which every rank has `listed`, with a tensor for each, and `own` is its own."""
    common([own, listed.given[rank]])
    shapes = _distinct([own, *listed.given])
    if data.lengths is None and len(shapes) <= 1:
        data.shape = shapes.pop() if shapes else FLAT
    else:
        data.compare_shape(listed)


def of_rows(tensors: Sequence[Tensor]) -> ComparedShape:
    """For an all-to-all of lists. A rank whose tensors all have like rows needs them of all."""
    shapes = [_squeezed(tensor) for tensor in tensors]
    rows = {shape[1:] if all(shape) else () for shape in shapes}
    return (_ANY_ROWS, *rows.pop()) if len(rows) == 1 and () not in rows else FLAT


def concatenated(x: Tensor, size: int) -> Tensor:
    """An input with a block for each rank. Some ranks may stack the blocks, and others not."""
    if len(of(x, "the input")) < 3:
        return x
    shape = _squeezed(x)
    return x.reshape(size * shape[1], *shape[2:]) if len(shape) > 2 and shape[0] == size else x
