"""Buffer specifications, such as `[array, counts, displacements, datatype]`, as lists of views.

Messages and the calls of `exchange` move a vector or subarray type where it lies. The other
collectives copy it, and all calls copy a type of many short, irregular blocks.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import _engine
from plait.calls.operands import Array
from plait.mpi import layouts
from plait.mpi.buffers import Memory
from plait.mpi.constants import ERR_BUFFER, ERR_COUNT, ERR_TYPE, IN_PLACE
from plait.mpi.datatypes import BY_CODE, Datatype, TypeMap
from plait.mpi.errors import invalid
from plait.mpi.layouts import RAW, Offsets

_EMPTY = np.empty(0, RAW)

Packed = tuple[Array, Offsets, Array]
"""A view, the offsets to pick along its last axis, and a copy of the elements there."""


class Region:
    """Some elements of a buffer. What no view can describe is copied, and `unpack` puts it back."""

    __slots__ = ("arrays", "count", "element", "packed")

    def __init__(
        self, arrays: list[Array], element: np.dtype[Any], count: int, packed: Sequence[Packed] = ()
    ) -> None:
        self.arrays = arrays
        # No elements are no elements of any type, so all ranks give them the same.
        self.element = element if count else RAW
        self.count = count
        self.packed = packed

    @property
    def data(self) -> Any:
        """As a `plait.Group` takes it: flat, or a list."""
        if not self.count:
            return _EMPTY
        if len(self.arrays) == 1 and self.arrays[0].ndim == 1:
            return self.arrays[0]
        return [array.reshape(-1) if array.flags.c_contiguous else array for array in self.arrays]

    @property
    def nbytes(self) -> int:
        return self.count * self.element.itemsize

    def unpack(self) -> None:
        for view, picks, copy in self.packed:
            view[..., picks] = copy

    def copy(self) -> Array:
        return np.concatenate([*self.arrays, np.empty(0, self.element)], axis=None)

    def snapshot(self) -> Array:
        """A copy that serves as a buffer without a datatype."""
        return (self.as_bytes() if self.element.names else self).copy()

    def fill(self, values: Array) -> None:
        start = 0
        for array in self.arrays:
            array[...] = values[start : start + array.size].reshape(array.shape)
            start += array.size
        self.unpack()

    def part(self, start: int, end: int) -> Region:
        """Only a flat array is ever cut."""
        arrays, first = [], 0
        for array in self.arrays:
            low, high = max(start - first, 0), min(end - first, array.size)
            if low < high:
                arrays.append(array if high - low == array.size else array[low:high])
            first += array.size
        return Region(arrays, self.element, end - start, self.packed)

    def as_bytes(self) -> Region:
        if self.element == RAW:
            return self
        arrays = [(a if a.flags.c_contiguous else a[..., None]).view(RAW) for a in self.arrays]
        return Region(arrays, RAW, self.nbytes, self.packed)

    def like(self, other: Region) -> Region:
        """With the elements of the call's other buffer. Bytes match any."""
        element = other.element
        if self.element == element or not (self.count and other.count):
            return self
        if element == RAW:
            return self.as_bytes()
        if self.element != RAW or not all(
            array.flags.c_contiguous and array.size % element.itemsize == 0 for array in self.arrays
        ):
            raise invalid(ERR_TYPE, f"one buffer holds {element}, and the other {self.element}")
        arrays = [array.reshape(-1).view(element) for array in self.arrays]
        return Region(arrays, element, self.count // element.itemsize, self.packed)


def joined(regions: Sequence[Region]) -> Region:
    """They must hold the same kind of element."""
    filled = [region for region in regions if region.count]
    return Region(
        [array for region in filled for array in region.arrays],
        filled[0].element if filled else RAW,
        sum(region.count for region in filled),
        [each for region in filled for each in region.packed],
    )


class Parts(NamedTuple):
    """A block for each rank, with its count of the region's elements, and its own dtype."""

    region: Region
    counts: list[int]
    elements: list[np.dtype[Any]]

    @classmethod
    def of(cls, blocks: Sequence[Region]) -> Parts:
        elements = [block.element for block in blocks]
        if len({block.element for block in blocks if block.count}) > 1:
            blocks = [block.as_bytes() for block in blocks]
        return cls(joined(blocks), [block.count for block in blocks], elements)

    @classmethod
    def only(cls, block: Region, rank: int, size: int) -> Parts:
        counts = [0] * size
        counts[rank] = block.count
        return cls(block, counts, [block.element] * size)

    def block(self, rank: int) -> Region:
        start = sum(self.counts[:rank])
        return self.region.part(start, start + self.counts[rank])

    def without(self, rank: int) -> Parts:
        region, counts = self.region, self.counts.copy()
        start, skipped, counts[rank] = sum(counts[:rank]), counts[rank], 0
        rest = joined([region.part(0, start), region.part(start + skipped, region.count)])
        return Parts(rest, counts, self.elements)


def is_in_place(spec: Any) -> bool:
    is_listed = isinstance(spec, list | tuple) and len(spec) > 0
    return spec is None or (spec[0] if is_listed else spec) is IN_PLACE


def retained(spec: Any) -> Any:
    """For a persistent call: what the program frees or changes meanwhile stays as it was."""
    if isinstance(spec, Datatype):
        return Datatype(spec)
    return type(spec)(map(retained, spec)) if type(spec) in (list, tuple) else spec


def _is_type(value: object) -> bool:
    return isinstance(value, Datatype | str)


def _count(value: Any) -> int:
    if (count := operator.index(value)) < 0:
        raise invalid(ERR_COUNT, f"a count cannot be {count}")
    return count


def per_block(values: Iterable[Any], name: str, blocks: int) -> list[int]:
    numbers = [operator.index(value) for value in values]
    if len(numbers) != blocks:
        raise invalid(ERR_COUNT, f"expected {blocks} {name}, one for each rank, not {len(numbers)}")
    return numbers


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


class Spec:
    """A buffer with what was given beside it. Counts and displacements are None if left out."""

    __slots__ = ("counts", "displacements", "memory", "types")

    def __init__(self, spec: Any, *, writable: bool, has_types: bool = False) -> None:
        items = list(spec) if isinstance(spec, list | tuple) else [spec]
        if not 1 <= len(items) <= 4:
            raise invalid(
                ERR_BUFFER, f"a buffer's specification has 2 to 4 items, not {len(items)}"
            )
        if items[0] is IN_PLACE:
            raise invalid(ERR_BUFFER, "IN_PLACE cannot stand for this buffer on this rank")
        self.memory = Memory(items.pop(0), writable=writable)
        ends_with_type = items and (has_types or len(items) == 3 or _is_type(items[-1]))
        self.types = items.pop() if ends_with_type else None
        if len(items) == 2 and items[1] is None:
            items.pop()
        if len(items) == 1 and isinstance(items[0], tuple) and len(items[0]) == 2:
            items = list(items[0])  # so counts for two ranks must not be a tuple, as in mpi4py
        self.counts, self.displacements = [*items, None, None][:2]

    @property
    def datatype(self) -> Datatype:
        if self.types is not None:
            return _datatype(self.types)
        dtype = self.memory.dtype
        if not dtype.isnative or dtype.char not in BY_CODE or dtype.kind == "V":
            raise invalid(ERR_TYPE, f"no datatype is known for dtype {dtype}; give one, or BYTE")
        return BY_CODE[dtype.char]

    def entries(self, typemap: TypeMap, skipped: int = 0) -> int:
        """How many of this datatype the buffer holds."""
        nbytes = self.memory.bytes.size - skipped * typemap.extent
        if nbytes == 0:
            return 0
        if typemap.extent <= 0 or nbytes < 0 or nbytes % typemap.extent:
            raise invalid(
                ERR_COUNT,
                f"give a count: {nbytes} bytes are no multiple of the extent {typemap.extent}",
            )
        return nbytes // typemap.extent

    def region(self, typemap: TypeMap, count: int, offset: int) -> Region:
        if not count or not typemap.layout:
            return Region([], RAW, 0)
        element = typemap.layout[0].element
        end = offset + count * typemap.extent
        if typemap.dtype is not None and offset >= 0 and end <= self.memory.bytes.size:
            return Region([self.memory.bytes[offset:end].view(element)], element, count)
        arrays, packed = [], []
        layout = layouts.repeated(typemap.layout, count, typemap.extent)
        for piece in layouts.shifted(layout, offset):
            view = self.memory.view(piece)
            if piece.picks is None:
                arrays.append(view)
            else:
                arrays.append(np.ascontiguousarray(view[..., piece.picks]))
                packed.append((view, piece.picks, arrays[-1]))
        return Region(arrays, element, sum(array.size for array in arrays), packed)

    def even(self, blocks: int) -> tuple[TypeMap, int, int]:
        """The datatype, the count of each block, and the offset of the first."""
        typemap = self.datatype._live
        skipped = operator.index(0 if self.displacements is None else self.displacements)
        if self.counts is not None:
            return typemap, _count(self.counts), skipped * typemap.extent
        entries = self.entries(typemap, skipped)
        if blocks and entries % blocks:
            raise invalid(ERR_COUNT, f"{blocks} ranks cannot share {entries} entries equally")
        return typemap, entries // max(blocks, 1), skipped * typemap.extent


def _datatype(value: Any) -> Datatype:
    if not _is_type(value):
        raise TypeError(f"expected a Datatype or its code, not {value!r}")
    return value if isinstance(value, Datatype) else Datatype.fromcode(value)


def whole(spec: Any, *, writable: bool, blocks: int = 1) -> Region:
    """So many equal blocks in a row. A count is that of one block."""
    if (array := _engine.mpi_plain(spec, writable, blocks)) is not None:
        return Region([array], array.dtype, array.size)
    parsed = Spec(spec, writable=writable)
    typemap, count, offset = parsed.even(blocks)
    return parsed.region(typemap, count * blocks, offset)


def equal_blocks(spec: Any, blocks: int, *, writable: bool) -> Parts:
    parsed = Spec(spec, writable=writable)
    typemap, count, offset = parsed.even(blocks)
    step = count * typemap.extent
    return Parts.of([parsed.region(typemap, count, offset + n * step) for n in range(blocks)])


def varying_blocks(spec: Any, blocks: int, *, writable: bool) -> Parts:
    """As in `Gatherv`. One number is every count, or the step between the displacements."""
    parsed = Spec(spec, writable=writable)
    typemap, given = parsed.datatype._live, parsed.displacements
    if parsed.counts is None:
        least, longer = divmod(parsed.entries(typemap), max(blocks, 1))
        counts = [least + (block < longer) for block in range(blocks)]
    else:
        several = parsed.counts if _is_several(parsed.counts) else [parsed.counts] * blocks
        counts = per_block(several, "counts", blocks)
        _count(min(counts, default=0))
    *in_a_row, total = itertools.accumulate(counts, initial=0)
    starts = in_a_row
    if given is not None:
        several = given if _is_several(given) else [block * given for block in range(blocks)]
        starts = per_block(several, "displacements", blocks)
    if typemap.dtype is not None and starts == in_a_row:
        region = parsed.region(typemap, total, 0)
        return Parts(region, counts, [region.element] * blocks)
    each = zip(counts, starts, strict=True)
    return Parts.of([parsed.region(typemap, n, start * typemap.extent) for n, start in each])


def typed_blocks(spec: Any, blocks: int, *, writable: bool) -> Parts:
    """As in `Alltoallw`: each has a datatype of its own, and displacements are in bytes."""
    parsed = Spec(spec, writable=writable, has_types=True)
    if not _is_several(parsed.types) or len(types := list(parsed.types or ())) != blocks:
        raise invalid(ERR_TYPE, f"expected {blocks} datatypes, one for each rank")
    counts = [1] * blocks if parsed.counts is None else parsed.counts
    starts = [0] * blocks if parsed.displacements is None else parsed.displacements
    counts, starts = per_block(counts, "counts", blocks), per_block(starts, "displacements", blocks)
    return Parts.of(
        [
            parsed.region(_datatype(datatype)._live, _count(count), start) if count else joined(())
            for datatype, count, start in zip(types, counts, starts, strict=True)
        ]
    )
