"""Adasum's two steps as Triton kernels. One launch serves all tensors.

The host waits only when it first sees a set of sizes, to copy their table to the GPU.
A program takes one tile, which lies within one tensor. The tiles' products are added in a fixed
order, and not by atomics, so that a run can be repeated to the bit.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.torch._adasum.arithmetic import LEAST_SQUARED_NORM, parts

BLOCK = 1024
TILE = 16 * BLOCK
# As bits, since a literal float passes through float32.
_LEAST = tl.constexpr(struct.unpack("q", struct.pack("d", LEAST_SQUARED_NORM))[0])


@triton.jit
def _load(values: tl.tensor, at: tl.tensor, stop: tl.tensor) -> tl.tensor:
    loaded = tl.load(values + at, mask=at < stop, other=0.0)
    if loaded.dtype != tl.float64:  # half precision converts only by way of float32
        loaded = loaded.to(tl.float32)
    return loaded.to(tl.float64)


@triton.jit
def measure_tiles(
    a: tl.tensor, b: tl.tensor, tiles: tl.tensor, partials: tl.tensor, block: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    start, stop = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    both = tl.zeros([block], tl.float64)
    first = tl.zeros([block], tl.float64)
    second = tl.zeros([block], tl.float64)
    while start < stop:
        at = start + tl.arange(0, block)
        x, y = _load(a, at, stop), _load(b, at, stop)
        both += x * y
        first += x * x
        second += y * y
        start += block
    tl.store(partials + 3 * tile, tl.sum(both))
    tl.store(partials + 3 * tile + 1, tl.sum(first))
    tl.store(partials + 3 * tile + 2, tl.sum(second))


@triton.jit
def add_tiles(
    partials: tl.tensor, firsts: tl.tensor, products: tl.tensor, block: tl.constexpr
) -> None:
    tensor, column = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(firsts + tensor), tl.load(firsts + tensor + 1)
    total = tl.zeros([block], tl.float64)
    while start < stop:
        at = start + tl.arange(0, block)
        total += tl.load(partials + 3 * at + column, mask=at < stop, other=0.0)
        start += block
    place = products + 3 * tensor + column
    tl.store(place, tl.load(place) + tl.sum(total))


@triton.jit
def _weight(product: tl.tensor, squared_norm: tl.tensor) -> tl.tensor:
    is_short = squared_norm < tl.full([], _LEAST, tl.int64).to(tl.float64, bitcast=True)
    return tl.where(is_short, 1.0, 1 - product / (2 * tl.where(is_short, 1.0, squared_norm)))


@triton.jit
def blend_tiles(
    a: tl.tensor,
    b: tl.tensor,
    tiles: tl.tensor,
    products: tl.tensor,
    into: tl.tensor,
    block: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    start, stop = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    own = products + 3 * tl.load(tiles + 3 * tile + 2)
    first, second = _weight(tl.load(own), tl.load(own + 1)), _weight(tl.load(own), tl.load(own + 2))
    while start < stop:
        at = start + tl.arange(0, block)
        result = _load(a, at, stop) * first + _load(b, at, stop) * second
        if into.dtype.element_ty == tl.float64:
            tl.store(into + at, result, mask=at < stop)
        else:
            tl.store(into + at, result.to(tl.float32).to(into.dtype.element_ty), mask=at < stop)
        start += block


class _Tiling(NamedTuple):
    tiles: Tensor
    """A row of start, stop and tensor for each."""
    firsts: Tensor
    """Each tensor's first tile, and the number of tiles."""


@lru_cache(maxsize=1024)
def _tiling(sizes: tuple[int, ...], span: range, device: torch.device) -> _Tiling:
    rows, counts = [], [0] * (len(sizes) + 1)
    for tensor, part in parts(sizes, span):
        # Tiles end on multiples of their length, so that all but a tensor's first are aligned.
        starts = range(part.start - part.start % TILE, part.stop, TILE)
        rows += [(max(at, part.start), min(at + TILE, part.stop), tensor) for at in starts]
        counts[tensor + 1] = len(starts)
    # Any stream may read these next. So no kernel computes them, and their copies block.
    tables = rows, list(itertools.accumulate(counts))
    return _Tiling(*(torch.tensor(table, dtype=torch.int64, device=device) for table in tables))


@contextlib.contextmanager
def _launching(sizes: tuple[int, ...], span: range, device: torch.device) -> Iterator[_Tiling]:
    tiling = _tiling(sizes, span, device)
    if device.type != "cuda":  # Triton's interpreter
        yield tiling
        return
    with torch.cuda.device(device):  # Triton launches on the current device's current stream
        for table in tiling:
            # The cache may drop it while a kernel is queued, and its own stream would reuse it.
            table.record_stream(torch.cuda.current_stream())
        yield tiling


class Triton:
    def measure(
        self, a: Tensor, b: Tensor, sizes: tuple[int, ...], span: range, products: Tensor
    ) -> None:
        with _launching(sizes, span, a.device) as (tiles, firsts):
            partials = products.new_empty(len(tiles), 3)
            measure_tiles[(len(tiles),)](a, b, tiles, partials, BLOCK)
            add_tiles[len(sizes), 3](partials, firsts, products, BLOCK)

    def blend(
        self,
        a: Tensor,
        b: Tensor,
        sizes: tuple[int, ...],
        span: range,
        products: Tensor,
        into: Tensor,
    ) -> None:
        with _launching(sizes, span, a.device) as (tiles, _):
            blend_tiles[(len(tiles),)](a, b, tiles, products, into, BLOCK)
