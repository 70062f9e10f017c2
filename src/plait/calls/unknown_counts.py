"""What ranks tell each other before a call whose counts only some of them know."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.calls import blocks
from plait.calls.blocks import Blocks
from plait.calls.dtypes import named_dtype
from plait.calls.operands import Array, Operand
from plait.errors import UsageError

_MAX_AXES = 64  # NumPy's


def is_auto(counts: object) -> bool:
    return isinstance(counts, str) and counts == "auto"


def as_message(name: str, counts: Sequence[int]) -> Array:
    """Its dtype is its own, so that it pairs with no other call."""
    if max(counts) >> 63:
        raise UsageError(f"a count is {max(counts)}, which no array can hold")
    return np.array(counts, np.int64).view([(f"counts for {name}", np.int64)])


def read(message: Array) -> list[int]:
    counts: list[int] = message.view(np.int64).tolist()
    return counts


class Parts:
    """A scatter's parts. The root fills in their `description`, and the others receive it."""

    def __init__(self, x: Any, size: int, *, is_root: bool) -> None:
        self.description = np.zeros(
            (),
            [
                ("counts for scatter", np.int64, size),
                ("axes", np.int64),
                ("row", np.int64, _MAX_AXES),
                ("dtype", "S32"),
            ],
        )
        self._source = Operand(x, "x", writable=False) if is_root else None
        if self._source:
            self._describe(self._source, size)

    def _describe(self, source: Operand, size: int) -> None:
        if isinstance(source.given, list | tuple):
            if len(source.arrays) != size:
                raise UsageError(
                    f"x has {len(source.arrays)} arrays, but the group has {size} ranks"
                )
            shapes = [array.shape or (1,) for array in source.arrays]
        else:
            rows, *row = source.shape or (1,)
            shapes = [(rows // size + (rank < rows % size), *row) for rank in range(size)]
        if len({shape[1:] for shape in shapes}) > 1:
            raise UsageError(
                f"the arrays of x may differ in axis 0 alone, but have shapes {shapes}"
            )
        axes = len(shapes[0]) - 1
        self.description["counts for scatter"] = [shape[0] for shape in shapes]
        self.description["axes"] = axes
        self.description["row"][:axes] = shapes[0][1:]
        dtype = source.dtype
        if dtype.fields is None:
            self.description["dtype"] = dtype.str if np.dtype(dtype.str) == dtype else dtype.name

    def blocks(self, out: Any, rank: int) -> Blocks:
        rows, axes, row, name = self.description.item()
        shape = (int(rows[rank]), *row[:axes].tolist())
        if out is None and self._source:
            out = self._source.new_like(shape).given
        elif out is None:
            if not name:
                raise UsageError("a scatter of a structured dtype needs out= on all but the root")
            text = name.decode()
            out = np.empty(shape, named_dtype(text, 0) if text[0].isalpha() else text)
        target = Operand(out, "out", writable=True)
        if target.count != math.prod(shape):
            raise UsageError(
                f"out has {target.count} elements, but this rank's part has shape {shape}"
            )
        lengths = (rows * math.prod(shape[1:])).tolist()
        if self._source:
            data = blocks.scattered(self._source.arrays, target.arrays, lengths, rank, len(rows))
        else:
            data = blocks.dealt_to(target.arrays, lengths, rank, len(rows))
        data.finish = lambda: out
        return data
