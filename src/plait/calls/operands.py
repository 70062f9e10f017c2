"""A caller's array, or list of arrays, checked and seen through NumPy without a copy."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait import _engine
from plait.calls import dlpack, scalars, tensors
from plait.errors import UsageError

Array = np.ndarray[Any, Any]
ComparedShape = tuple[int, ...] | int
"""An array's shape, or a hash of several. The engine leaves out axes of length 1."""

FLAT: ComparedShape = ()
_ARITHMETIC_HOOKS = ("__array_ufunc__", "__array_function__", "__array_wrap__")


class Operand:
    """A list counts as its arrays' elements, joined into one flat array."""

    __slots__ = ("arrays", "count", "dtype", "given", "name", "shape")

    def __init__(self, given: Any, name: str, *, writable: bool) -> None:
        self.given = given
        self.name = name
        self.arrays: tuple[Array, ...]
        self.shape: tuple[int, ...]
        if isinstance(given, list | tuple):
            self.arrays = tuple(
                item if _is_plain(item) else _as_array(item, f"{name}[{i}]", writable)
                for i, item in enumerate(given)
            )
            self.count = sum(array.size for array in self.arrays)
            self.shape = (self.count,)
            self.dtype = self.arrays[0].dtype if given else np.dtype(np.float32)
            self._check_list(writable)
        else:
            if scalars.is_scalar(given):
                if writable:
                    raise UsageError(f"{name} is a scalar, which cannot be written; pass an array")
                given = scalars.held(given)
            array = _as_array(given, name, writable)
            self.arrays = (array,)
            self.count = array.size
            self.shape = array.shape
            self.dtype = array.dtype

    def _check_list(self, writable: bool) -> None:
        for i, array in enumerate(self.arrays):
            if array.dtype != self.dtype:
                raise UsageError(
                    f"{self.name}[0] has dtype {self.dtype} but {self.name}[{i}] has "
                    f"{array.dtype}; make one call for each dtype"
                )
        if writable and _any_overlap(self.arrays):
            raise UsageError(f"two arrays of {self.name} overlap in memory")

    def new_like(self, shape: tuple[int, ...]) -> Operand:
        """A result of the caller's own kind: a tensor for a tensor, else a NumPy array."""
        model = self.given[0] if isinstance(self.given, list | tuple) and self.given else self.given
        if not tensors.is_tensor(model):
            make = partial(np.empty, shape, self.dtype)
            nbytes = math.prod(shape) * self.dtype.itemsize
            is_shared = self.arrays and _engine.wants_shared_result(self.arrays[0], nbytes)
            return Operand(_engine.make_shared(make) if is_shared else make(), "out", writable=True)
        made = Operand(model.new_empty(shape), "out", writable=True)
        _engine.advise_huge_pages(made.arrays[0])  # as NumPy does for its own
        return made

    def joined(self) -> Array:
        """Its elements as one array, which for a list is a copy."""
        if not isinstance(self.given, list | tuple):
            return self.arrays[0]
        return np.concatenate([np.empty(0, self.dtype), *self.arrays], axis=None, dtype=self.dtype)

    def assign(self, values: Array) -> Any:
        """Fill it from so many elements in any shape, and return what the caller gave."""
        rest = values.reshape(-1)
        for array in self.arrays:
            array[...], rest = rest[: array.size].reshape(array.shape), rest[array.size :]
        return self.given

    def squeezed_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(n for n in array.shape if n != 1) for array in self.arrays]

    def compared_shape(self) -> ComparedShape:
        """A list of equal arrays counts as their stack, and one of flat arrays as flat."""
        if len(self.arrays) == 1:
            return tuple(self.arrays[0].shape)
        if all(array.ndim < 2 for array in self.arrays):
            return FLAT
        shapes = self.squeezed_shapes()
        if all(len(shape) < 2 for shape in shapes):
            return FLAT
        if len(set(shapes)) == 1:
            return (len(shapes), *shapes[0])
        return hash(tuple(shapes)) & 0xFFFF_FFFF | 1  # that of integers is the same everywhere

    def is_flat(self) -> bool:
        return len(self.arrays) == 1 and self.arrays[0].flags.c_contiguous

    def may_overlap(self, other: Operand) -> bool:
        if len(self.arrays) == 1:
            return any(np.may_share_memory(self.arrays[0], array) for array in other.arrays)
        return _any_overlap(self.arrays + other.arrays)

    def is_part_of(self, whole: Operand, offset: int) -> bool:
        """Whether this is exactly the elements of `whole` from `offset` on."""
        if self.given is whole.given:
            return self.count == whole.count
        if len(self.arrays) != 1 or len(whole.arrays) != 1:
            return False
        part, array = self.arrays[0], whole.arrays[0]
        contiguous = part.flags.c_contiguous and array.flags.c_contiguous
        return contiguous and byte_bounds(part)[0] == byte_bounds(array)[0] + offset * part.itemsize


def _is_plain(value: Any) -> bool:
    """A shortcut for long lists: `_as_array` would return it as it is."""
    return type(value) is np.ndarray and value.flags.carray and not value.dtype.hasobject


def _as_array(value: Any, name: str, writable: bool) -> Array:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, np.ndarray):
        array = _without_subclass(value, name)
    elif tensors.is_tensor(value):
        array = tensors.as_array(value, name, writable=writable)
    else:
        array = _import_foreign(value, name)
    if array.dtype.hasobject:
        raise UsageError(f"{name} has dtype {array.dtype}, which holds Python objects, not data")
    if writable:
        flags = array.flags
        if not flags.writeable:
            advice = "a writable array" if name.startswith("out") else "out= or a copy"
            raise UsageError(f"{name} is read-only, but the call writes to it; pass {advice}")
        if not flags.forc and _overlaps_itself(array):
            raise UsageError(f"{name} has elements that share memory, so it cannot hold a result")
    return array


def _without_subclass(value: Array, name: str) -> Array:
    """Only the elements travel, so a subclass that adds a mask, a unit or the like is refused."""
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError(
            f"{name} is a masked array, and its mask would be lost; "
            "pass .filled(value), or .data and .mask in calls of their own"
        )
    own = [kind for kind in type(value).__mro__ if kind.__module__.split(".")[0] != "numpy"][:-1]
    hooks = any(hook in vars(kind) for kind in own for hook in _ARITHMETIC_HOOKS)
    slots = any(vars(kind).get("__slots__") for kind in own)
    has_state = own and vars(value) if hasattr(value, "__dict__") else False
    if hooks or slots or (has_state and not isinstance(value, np.memmap | np.matrix)):
        raise UsageError(
            f"{name} is a {type(value).__name__}, which holds more than its elements, such as a "
            f"unit; if the elements alone will do, pass np.asarray({name})"
        )
    return np.asarray(value)


def _import_foreign(value: Any, name: str) -> Array:
    if isinstance(value, np.generic):  # in a list
        array = np.asarray(value)
        array.flags.writeable = False  # it is a copy, so a result written to it would be lost
        return array
    try:
        if hasattr(value, "__dlpack__"):
            return dlpack.as_array(value)
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise UsageError(
            f"{name} must be a CPU array with the buffer protocol or DLPack, "
            f"not {type(value).__name__} ({error}); other things need a call named for objects"
        ) from None


def _overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.itemsize
    for stride, extent in axes:
        if stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    # Axes that interleave may still be disjoint. Two elements that meet differ first on some axis.
    return any(
        np.shares_memory(rest[:1], rest[1:])
        for rest in (array[(0,) * axis] for axis in range(array.ndim))
    )


def _any_overlap(arrays: tuple[Array, ...]) -> bool:
    if _engine.lie_apart(arrays):
        return False
    spans = sorted((*byte_bounds(array), i) for i, array in enumerate(arrays) if array.size)
    reaching: list[tuple[int, int]] = []
    for low, high, i in spans:
        reaching = [(end, j) for end, j in reaching if end > low]
        if any(np.shares_memory(arrays[i], arrays[j]) for _, j in reaching):
            return True
        reaching.append((high, i))
    return False
