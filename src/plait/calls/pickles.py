"""An object as a message: its pickle, with large buffers beside it so that none is copied.

A message without such buffers is the bare pickle. Any other is a head and then the buffers, each
padded to 64 bytes. The head has 64-bit words and then the pickle. The words are the version, the
number of buffers, and the lengths of the pickle and of each buffer.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from plait import _engine
from plait.calls.operands import Array
from plait.errors import UsageError

Message: TypeAlias = bytes | tuple[Array, ...]

_VERSION = 1  # no pickle begins with this byte
_WORD = np.dtype("<u8")
_ALIGNMENT = 64
_ZEROS = np.zeros(_ALIGNMENT, np.uint8)


def encode(value: object, name: str) -> Message:
    try:
        return _engine.encode_object(value)
    except Exception as error:
        raise UsageError(f"{name} cannot be pickled: {type(error).__name__}: {error}") from error


def lay_out(pickled: bytes, buffers: Sequence[pickle.PickleBuffer]) -> tuple[Array, ...]:
    """The head, and then each buffer and its padding."""
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    words = np.array([_VERSION, len(arrays), len(pickled), *map(len, arrays)], _WORD)
    length = words.nbytes + len(pickled)
    head = bytearray().join((words.data, pickled, bytes(aligned(length) - length)))
    padded = (part for array in arrays for part in (array, _padding(len(array))))
    return np.frombuffer(head, np.uint8), *padded


def arrays_of(message: Message) -> tuple[Array, ...]:
    return (np.frombuffer(message, np.uint8),) if isinstance(message, bytes) else message


def padded(message: Message) -> tuple[Array, ...]:
    """So that the buffers of a message that follows it are aligned."""
    arrays = arrays_of(message)
    return (*arrays, _padding(len(message))) if isinstance(message, bytes) else arrays


def aligned(length: int) -> int:
    return length + -length % _ALIGNMENT


def _padding(length: int) -> Array:
    return _ZEROS[: -length % _ALIGNMENT]


def read_head(message: Array) -> tuple[Array, list[int]]:
    """The pickle, and the lengths of its buffers."""
    if not len(message) or message[0] != _VERSION:
        return message, []
    start = _WORD.itemsize * (3 + int(message[:16].view(_WORD)[1]))
    length, *lengths = message[16:start].view(_WORD).tolist()
    return message[start : start + length], lengths


def load(pickled: Array, buffers: Sequence[Array]) -> Any:
    return pickle.loads(pickled.data, buffers=[buffer.data for buffer in buffers])


def decode(message: Array) -> Any:
    """The object's large arrays are views of `message`."""
    pickled, lengths = read_head(message)
    start = aligned(_WORD.itemsize * (3 + len(lengths)) + len(pickled))
    buffers = []
    for length in lengths:
        buffers.append(message[start : start + length])
        start += aligned(length)
    return load(pickled, buffers)
