"""Arrays that offer DLPack, as NumPy arrays over the same memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait import _engine
from plait.calls.dtypes import named_dtype

# By DLPack's type code. The names of the first kinds end with their number of bits.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def as_array(value: Any) -> np.ndarray[Any, Any]:
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:  # before version 1, which has no flag for read-only memory
        capsule = value.__dlpack__()
    is_immutable = _has_read_only_buffer(value)
    address, (code, bits, lanes), shape, strides, writable, owner = _engine.open_capsule(capsule)
    if bits % 8 or not lanes or not (code in _KINDS or code in _NAMES):
        raise TypeError(f"DLPack's type {code} of {lanes} x {bits} bits is not supported")
    if (_KINDS.get(code), bits, lanes) == ("float", 128, 2):  # `bits` is too short for clongdouble
        code, bits, lanes = 5, 256, 1
    dtype = named_dtype(_NAMES.get(code) or f"{_KINDS[code]}{bits}", bits // 8)
    if lanes != 1:  # a vector type is one more axis
        shape, strides = [*shape, lanes], [*(stride * lanes for stride in strides), 1]
    array = _engine.array_at(address, dtype, shape, strides, owner)
    if is_immutable or not writable or (array.size and not _engine.is_writable(address)):
        array.flags.writeable = False
    return array


def _has_read_only_buffer(value: Any) -> bool:
    """That is how JAX and TensorFlow say that their arrays are immutable."""
    try:
        return memoryview(value).readonly
    except TypeError:
        return False
    except (BufferError, ValueError):  # it has the protocol, but no format for this dtype
        return True
