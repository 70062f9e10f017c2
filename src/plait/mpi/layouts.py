"""Where a datatype's elements lie in memory: a few strided views, in the order that they travel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Offsets: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

RAW = np.dtype(np.uint8)
_FEW_PIECES = 32
_LONG_PIECE_BYTES = 4096  # from which a view of its own is cheaper than an offset for each element


class Piece(NamedTuple):
    """Elements of one dtype. Offsets and strides are in bytes."""

    element: np.dtype[Any]
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    picks: Offsets | None = None
    """A last axis that no stride describes. The least of its offsets is 0."""

    @property
    def nbytes(self) -> int:
        picked = 1 if self.picks is None else len(self.picks)
        return math.prod(self.shape) * picked * self.element.itemsize

    def bounds(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        last = self.element.itemsize + (0 if self.picks is None else int(self.picks.max()))
        low = self.offset + sum(reach for reach in reaches if reach < 0)
        return low, self.offset + last + sum(reach for reach in reaches if reach > 0)

    def offsets(self) -> Offsets:
        found = np.array([self.offset], np.int64)
        for n, stride in zip(self.shape, self.strides, strict=True):
            found = np.add.outer(found, np.arange(n) * stride).ravel()
        return found if self.picks is None else np.add.outer(found, self.picks).ravel()

    def repeated(self, times: int, stride: int) -> Piece:
        shape, strides = self.shape, self.strides
        if shape and stride == shape[0] * strides[0]:
            return self._replace(shape=(times * shape[0], *shape[1:]))
        return self._replace(shape=(times, *shape), strides=(stride, *strides))

    def as_bytes(self) -> Piece:
        item = self.element.itemsize
        if self.picks is not None:
            picks = np.add.outer(self.picks, np.arange(item)).ravel()
            return self._replace(element=RAW, picks=picks)
        return Piece(RAW, self.offset, (*self.shape, item), (*self.strides, 1))


Layout: TypeAlias = tuple[Piece, ...]
"""Its pieces have one dtype, and none is empty."""


def nbytes(layout: Layout) -> int:
    return sum(piece.nbytes for piece in layout)


def bounds(layout: Layout) -> tuple[int, int]:
    lows, highs = zip(*(piece.bounds() for piece in layout), strict=True) if layout else ([0], [0])
    return min(lows), max(highs)


def shifted(layout: Layout, offset: int) -> Layout:
    return tuple(piece._replace(offset=piece.offset + offset) for piece in layout)


def repeated(layout: Layout, times: int, stride: int) -> Layout:
    if times == 1 or not layout or not times:
        return layout[: len(layout) * times]
    if len(layout) == 1:
        return (layout[0].repeated(times, stride),)
    if _suits_views(times * len(layout), times * nbytes(layout)):
        return tuple(piece for turn in range(times) for piece in shifted(layout, turn * stride))
    return (_picked(layout[0].element, _offsets(layout)).repeated(times, stride),)


def joined(layouts: Sequence[Layout]) -> Layout:
    """Elements of several dtypes travel as bytes."""
    pieces = tuple(piece for layout in layouts for piece in layout)
    if len({piece.element for piece in pieces}) > 1:
        pieces = tuple(piece.as_bytes() for piece in pieces)
    if _suits_views(len(pieces), nbytes(pieces)):
        return pieces
    return (_picked(pieces[0].element, _offsets(pieces)),)


def blocks(layout: Layout, extent: int, lengths: Sequence[int], starts: Sequence[int]) -> Layout:
    """From each start, so many copies of the layout, an extent apart."""
    total = sum(lengths) * nbytes(layout)
    if not total:
        return ()
    if _suits_views(len(lengths) * len(layout), total):
        each = zip(lengths, starts, strict=True)
        return joined([shifted(repeated(layout, n, extent), start) for n, start in each])
    before = np.cumsum(lengths) - lengths
    copies = np.repeat(starts - before * extent, lengths) + np.arange(sum(lengths)) * extent
    return (_picked(layout[0].element, np.add.outer(copies, _offsets(layout)).ravel()),)


def _suits_views(pieces: int, total_bytes: int) -> bool:
    return pieces <= _FEW_PIECES or total_bytes >= pieces * _LONG_PIECE_BYTES


def _offsets(layout: Layout) -> Offsets:
    return np.concatenate([piece.offsets() for piece in layout])


def _picked(element: np.dtype[Any], offsets: Offsets) -> Piece:
    least = int(offsets.min())
    return Piece(element, least, picks=offsets - least)
