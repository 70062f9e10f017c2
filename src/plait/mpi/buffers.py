"""The memory behind whatever a program passes as a buffer, and `MPI.buffer`."""

from __future__ import annotations

import operator
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait import _engine
from plait.calls import dlpack
from plait.calls.operands import Array
from plait.mpi.constants import BOTTOM, ERR_BUFFER
from plait.mpi.errors import invalid
from plait.mpi.layouts import RAW, Piece

_NOTHING = np.empty(0, RAW)


def _bytes_at(address: int, nbytes: int, owner: object, *, writable: bool) -> Array:
    array: Array = _engine.array_at(address, RAW, [nbytes], [1], owner)
    if not writable:
        array.flags.writeable = False
    return array


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _check_mapped(address: int, nbytes: int) -> None:
    if nbytes and not (_engine.is_writable(address) and _engine.is_writable(address + nbytes - 1)):
        raise invalid(
            ERR_BUFFER, f"the CPU cannot use the address {address:#x}; plait moves CPU memory only"
        )


def _from_cuda_interface(value: Any) -> Array:
    """Pinned and managed memory are described so too, and the CPU can use those."""
    interface = value.__cuda_array_interface__
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, is_read_only = interface["data"]
    nbytes = int(np.prod(shape)) * dtype.itemsize
    _check_mapped(address, nbytes)
    data = _bytes_at(address, nbytes, value, writable=not is_read_only) if nbytes else _NOTHING
    return np.ndarray(shape, dtype, data, strides=interface.get("strides"))


def flat_array(value: Any, *, writable: bool) -> Array:
    """Its elements in the order of memory."""
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = dlpack.as_array(value)
    elif hasattr(value, "__cuda_array_interface__"):
        array = _from_cuda_interface(value)
    else:
        try:
            array = np.asarray(memoryview(value))
        except TypeError:
            raise TypeError(
                f"expected an array or another buffer, not {type(value).__name__}; "
                "the calls in lower case take any object"
            ) from None
    flags = array.flags
    if array.dtype.hasobject:
        raise invalid(ERR_BUFFER, "an array of Python objects needs the calls in lower case")
    if not flags.forc:
        raise invalid(ERR_BUFFER, "the buffer is not contiguous; copy it, or use a datatype")
    if writable and not flags.writeable:
        raise invalid(ERR_BUFFER, "the buffer is read-only, but the call writes to it")
    return array if array.ndim == 1 else (array if flags.c_contiguous else array.T).reshape(-1)


class Memory:
    """The bytes from which a buffer specification counts."""

    __slots__ = ("_is_address", "bytes", "dtype")

    def __init__(self, value: Any, *, writable: bool) -> None:
        is_nothing = value is None or value is BOTTOM
        array = _NOTHING if is_nothing else flat_array(value, writable=writable)
        self.dtype = array.dtype
        self.bytes = array.view(RAW)
        self._is_address = value is BOTTOM or (type(value) is buffer and value.obj is None)

    def view(self, piece: Piece) -> Array:
        """A piece with picks gets a last axis with an entry for every byte offset."""
        low, high = piece.bounds()
        data, origin = self.bytes, 0
        if low < 0 or high > data.size:
            data, origin = self._beyond(low, high), low
        shape, strides = piece.shape, piece.strides
        if piece.picks is not None:
            shape, strides = (*shape, int(piece.picks.max()) + 1), (*strides, 1)
        if not shape:
            shape, strides = (1,), (piece.element.itemsize,)
        return np.ndarray(shape, piece.element, data, piece.offset - origin, strides)

    def _beyond(self, low: int, high: int) -> Array:
        """A slice may stand for its first address, if what is meant lies in the whole array."""
        data = self.bytes
        start = 0 if data.base is _NOTHING or data is _NOTHING else _address(data)
        if self._is_address:
            _check_mapped(start + low, high - low)
        else:
            whole = data
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            least, most = byte_bounds(whole)
            if not least <= start + low <= start + high <= most:
                raise invalid(
                    ERR_BUFFER,
                    f"the counts, displacements and datatype reach from byte {low} to {high} "
                    f"of a buffer that has {data.size}",
                )
        return _bytes_at(start + low, high - low, data, writable=data.flags.writeable)


class buffer(np.ndarray[Any, Any]):
    """The bytes of another object. It is an array, as only those can export them in Python 3.11."""

    obj: object = None
    format = "B"

    def __new__(cls, buf: Any = b"") -> Self:
        return cls.frombuffer(buf)

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls.frombuffer((np.zeros if clear else np.empty)(nbytes, RAW))

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        made = flat_array(obj, writable=False).view(RAW).view(cls)
        made.obj = obj
        return made.toreadonly() if readonly else made

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        address, nbytes = operator.index(address), operator.index(nbytes)
        if nbytes < 0 or (nbytes and not address):
            raise invalid(ERR_BUFFER, f"no buffer has {nbytes} bytes at the address {address}")
        return _bytes_at(address, nbytes, address, writable=not readonly).view(cls)

    def toreadonly(self) -> Self:
        made = self.view()
        made.obj = self.obj
        made.flags.writeable = False
        return made

    def cast(self, format: Any, *shape: Any) -> Any:
        return self.data.cast(format, *shape)

    def __bool__(self) -> bool:
        return self.size > 0

    def __setitem__(self, index: Any, value: Any) -> None:
        is_bytes = isinstance(index, slice) and not isinstance(value, int)
        super().__setitem__(index, buffer(value) if is_bytes else value)

    address = property(_address)
    readonly = property(lambda self: not self.flags.writeable)


def Get_address(location: Any) -> int:
    if location is None or location is BOTTOM:
        return 0
    return _address(flat_array(location, writable=False))


def Alloc_mem(size: int, info: object = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    """The memory goes with the last reference to it."""
    mem.obj = None
