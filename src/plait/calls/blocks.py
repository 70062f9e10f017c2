"""The buffers of each collective: their shapes, and where each rank's block lies in them."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from plait import _engine
from plait.calls import options
from plait.calls.operands import FLAT, ComparedShape, Operand
from plait.errors import UsageError

_ANY_ROWS = -1


class Blocks:
    """A call's data. `source` or `target` is None on a rank that has no such buffer."""

    __slots__ = (
        "balance",
        "count",
        "data",
        "detail",
        "detail_hash",
        "finish",
        "in_place",
        "lengths",
        "read_only",
        "shape",
        "source",
        "target",
    )

    def __init__(self, source: Operand | None, target: Operand | None, count: int) -> None:
        data = source or target
        assert data is not None
        self.source = source
        self.target = target
        self.data = data
        self.count = count
        """Elements in a block; in an uneven call, in the longest block that all ranks know."""
        self.shape = FLAT
        """What the ranks compare, beside the count."""
        self.in_place = False
        """Whether the buffers overlap in the one way that the collective's in-place form has."""
        self.read_only = False
        """Whether the target already holds the result, and cannot be written."""
        self.lengths: tuple[Sequence[int], Sequence[int]] | None = None
        """In an uneven call, the elements in each block of the input and of the output."""
        self.detail = ""
        self.detail_hash = 0
        self.balance = 0
        self.finish: Callable[[], Any] | None = None
        """Makes the result once the engine is done, if that is not the target."""

    def offsets(self) -> list[list[int]] | None:
        if self.lengths is None:
            return None
        item = self.data.dtype.itemsize
        return [[0, *itertools.accumulate(n * item for n in side)] for side in self.lengths]

    def compare_shape(self, operand: Operand) -> None:
        self.shape = operand.compared_shape()
        if isinstance(self.shape, int):
            shapes = operand.squeezed_shapes()
            more = f" and {len(shapes) - 64} more, hash {self.shape:x}" * (len(shapes) > 64)
            self.detail = f"{self.detail or f'count={self.count}'}, shapes={shapes[:64]}{more}"

    def declare(self, label: str, numbers: Sequence[int]) -> None:
        """Add numbers that all ranks must agree on."""
        listed, self.detail_hash = _engine.count_terms(numbers)
        self.detail = f"{label}={listed}"

    def mark(self, purpose: str) -> None:
        """Make the call differ from one on the same buffers that has another purpose."""
        self.detail = f"{purpose}, {self.detail or f'count={self.count}'}"
        self.detail_hash ^= _engine.count_terms(list(purpose.encode()))[1]


def _output(out: Any, source: Operand, shape: tuple[int, ...]) -> Operand:
    if out is None:
        return source.new_like(shape)
    target = Operand(out, "out", writable=True)
    if target.dtype != source.dtype:
        raise UsageError(f"out has dtype {target.dtype}, but x has {source.dtype}")
    if target.count != math.prod(shape):
        raise UsageError(
            f"out has {target.count} elements, but the result has {math.prod(shape)}: shape {shape}"
        )
    return target


def _rows(operand: Operand) -> tuple[int, tuple[int, ...]]:
    """The length of axis 0 and the shape of a row. A scalar is one row."""
    return (operand.shape[0], operand.shape[1:]) if operand.shape else (1, ())


def rows_of(x: Any) -> int:
    return _rows(Operand(x, "x", writable=False))[0]


def _with_rows(operand: Operand, rows: int) -> ComparedShape:
    """The shape to compare where the ranks' arrays differ in axis 0 alone."""
    return (rows, *operand.shape[1:]) if len(operand.shape) > 1 else FLAT


def _check_equal_parts(operand: Operand | None, size: int) -> None:
    """A list of one array a rank is surely meant to be cut where its arrays end."""
    if operand and len(operand.arrays) == size and len({a.size for a in operand.arrays}) > 1:
        lengths, _ = _engine.count_terms([array.size for array in operand.arrays])
        raise UsageError(
            f"{operand.name} has one array a rank, with the unequal lengths {lengths}, "
            "but the ranks' parts are equal; pass the counts"
        )


def _equal_rows(operand: Operand, size: int) -> list[int]:
    _check_equal_parts(operand, size)
    rows, _ = _rows(operand)
    if rows % size:
        raise UsageError(
            f"axis 0 of {operand.name} has length {rows}, which {size} ranks cannot share equally; "
            "pass the counts"
        )
    return [rows // size] * size


def _shares(counts: Any, name: str, operand: Operand, size: int) -> list[int]:
    """Each rank's number of rows, where a row is like those of `operand`."""
    shares = options.counts(counts, name, size)
    # NumPy's own limit also leaves out empty axes.
    row_bytes = math.prod(filter(None, (operand.dtype.itemsize, *_rows(operand)[1])))
    if sum(shares) * row_bytes > sys.maxsize:
        raise UsageError(f"{name} add up to {sum(shares)} rows, which no array can hold")
    return shares


def _given_rows(counts: Any, name: str, operand: Operand, size: int) -> list[int]:
    shares = _shares(counts, name, operand, size)
    if sum(shares) != _rows(operand)[0]:
        raise UsageError(
            f"{name} add up to {sum(shares)}, but axis 0 of {operand.name} "
            f"has length {_rows(operand)[0]}"
        )
    return shares


def _per_rank(
    source: Operand | None, target: Operand | None, lengths: list[int], rank: int, *, gathers: bool
) -> Blocks:
    """One buffer has a block for each rank, and the other is this rank's block."""
    blocks = Blocks(source, target, max(lengths))
    if min(lengths) != blocks.count:
        own = [lengths[rank]]
        blocks.lengths = (own, lengths) if gathers else (lengths, own)
        blocks.declare("counts in elements", lengths)
    if source and target and source.may_overlap(target):
        part, whole = (source, target) if gathers else (target, source)
        blocks.in_place = part.is_part_of(whole, sum(lengths[:rank]))
    return blocks


def whole(x: Any, out: Any, *, has_input: bool = True, has_output: bool = True) -> Blocks:
    """Input and output are one block each, and without `out` the same array."""
    source: Operand | None
    target: Operand | None = None
    if x is None and not has_input and out is not None:
        source, target = None, Operand(out, "out", writable=True)
    else:
        source = Operand(x, "x", writable=has_output and out is None)
        if has_output:
            target = source if out is None else _output(out, source, source.shape)
    blocks = Blocks(source if has_input else None, target, 0)
    blocks.count = blocks.data.count
    blocks.in_place = bool(source and target and (out is None or source.is_part_of(target, 0)))
    if len(blocks.data.arrays) > 1:
        blocks.declare("fused counts", [array.size for array in blocks.data.arrays])
    if source:
        blocks.compare_shape(source)
    return blocks


def spread(x: Any, out: Any) -> Blocks:
    """A broadcast on its root, which has no need to write `x`."""
    try:
        return whole(x, out)
    except UsageError:
        if out is not None:
            raise
    blocks = whole(x, None, has_output=False)
    blocks.target = blocks.source
    blocks.in_place = blocks.read_only = True
    return blocks


def gathered(
    x: Any, out: Any, counts: Any, stack: bool, rank: int, size: int, *, has_output: bool = True
) -> Blocks:
    source = Operand(x, "x", writable=False)
    rows, row_shape = _rows(source)
    shares = [rows] * size if counts is None else _shares(counts, "counts", source, size)
    if shares[rank] != rows:
        raise UsageError(f"counts[{rank}] is {shares[rank]}, but axis 0 of x has length {rows}")
    if stack and min(shares) != max(shares):
        raise UsageError("stack=True needs equal counts")
    shape = (size, *source.shape) if stack else (sum(shares), *row_shape)
    target = _output(out, source, shape) if has_output else None
    row = math.prod(row_shape)
    blocks = _per_rank(source, target, [n * row for n in shares], rank, gathers=True)
    if counts is None:
        _check_equal_parts(target, size)
    if min(shares) == max(shares):
        blocks.compare_shape(source)
    else:
        blocks.shape = _with_rows(source, max(shares))
    return blocks


def scattered(x: Any, out: Any, counts: Any, rank: int, size: int) -> Blocks:
    source = Operand(x, "x", writable=False)
    shares = (
        _equal_rows(source, size) if counts is None else _given_rows(counts, "counts", source, size)
    )
    row_shape = _rows(source)[1]
    target = _output(out, source, (shares[rank], *row_shape))
    row = math.prod(row_shape)
    blocks = _per_rank(source, target, [n * row for n in shares], rank, gathers=False)
    blocks.compare_shape(source)
    return blocks


def dealt_to(out: Any, counts: Any, rank: int, size: int) -> Blocks:
    """A scatter off its root, where only `out` tells the dtype and the length of a row."""
    if out is None:
        raise UsageError("scatter needs out= on every rank but the root")
    target = Operand(out, "out", writable=True)
    if counts is None:
        return Blocks(None, target, target.count)
    shares = options.counts(counts, "counts", size)
    row = target.count // shares[rank] if shares[rank] else math.prod(_rows(target)[1])
    if row * shares[rank] != target.count:
        raise UsageError(f"out has {target.count} elements, which is not {shares[rank]} equal rows")
    if sum(shares) * row * target.dtype.itemsize > sys.maxsize:
        raise UsageError(f"counts add up to {sum(shares)} rows, which no array can hold")
    return _per_rank(None, target, [n * row for n in shares], rank, gathers=False)


def pieces(x: Any, out: Any, given: int, taken: int) -> Blocks:
    """A custom collective's, on a rank that holds `given` pieces before and `taken` after."""
    source = Operand(x, "x", writable=False) if given else None
    if source:
        if source.count % given:
            raise UsageError(f"x has {source.count} elements, which is not {given} equal pieces")
        count = source.count // given
        rows, row_shape = _rows(source)
        shape = (rows // given * taken, *row_shape) if rows % given == 0 else (count * taken,)
        blocks = Blocks(source, _output(out, source, shape) if taken else None, count)
        if rows % given == 0:
            blocks.shape = _with_rows(source, rows // given)
        return blocks
    if out is None:
        raise UsageError("a rank that holds no piece before needs out=, for the length and dtype")
    target = Operand(out, "out", writable=bool(taken))
    if not taken:  # it only relays, and `out` stands for one piece
        return Blocks(target, None, target.count)
    if target.count % taken:
        raise UsageError(f"out has {target.count} elements, which is not {taken} equal pieces")
    return Blocks(None, target, target.count // taken)


def exchanged(x: Any, out: Any, send_counts: Any, recv_counts: Any, rank: int, size: int) -> Blocks:
    source = Operand(x, "x", writable=False)
    if send_counts is None and recv_counts is None:
        _equal_rows(source, size)
        blocks = Blocks(source, _output(out, source, source.shape), source.count // size)
        _check_equal_parts(blocks.target, size)
        blocks.compare_shape(source)
        return blocks
    if send_counts is None or recv_counts is None:
        raise UsageError("an uneven alltoall needs send_counts beside recv_counts")
    sent = _given_rows(send_counts, "send_counts", source, size)
    received = _shares(recv_counts, "recv_counts", source, size)
    if sent[rank] != received[rank]:
        raise UsageError(
            f"rank {rank} sends itself {sent[rank]} rows, but expects {received[rank]}: "
            "send_counts and recv_counts differ"
        )
    row_shape = _rows(source)[1]
    blocks = Blocks(source, _output(out, source, (sum(received), *row_shape)), 0)
    row = math.prod(row_shape)
    sent, received = [n * row for n in sent], [n * row for n in received]
    blocks.lengths = (sent, received)
    blocks.shape = _with_rows(source, _ANY_ROWS)
    blocks.detail, blocks.detail_hash, blocks.balance = _engine.exchange_terms(rank, sent, received)
    return blocks
