"""`MPI.pickle`, by which a program can choose how its objects are serialized."""

from __future__ import annotations

import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait.calls import pickles
from plait.calls.operands import Array
from plait.mpi.buffers import buffer

_USUAL_THRESHOLD = 1 << 18


class Pickle:
    """`MPI.pickle.__init__(dill.dumps, dill.loads)` changes every call on objects."""

    def __init__(
        self,
        dumps: Callable[..., Any] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps = dumps or standard.dumps
        self._loads = loads or standard.loads
        self._is_custom = (self._dumps, self._loads) != (standard.dumps, standard.loads)
        self.PROTOCOL = standard.HIGHEST_PROTOCOL if protocol is None and not dumps else protocol
        self.THRESHOLD = _USUAL_THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> Any:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any) -> Any:
        if self._is_custom:
            return self._loads(bytes(data))
        return pickles.decode(np.array(buffer(data)))  # it may be a message that `Recv` took

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        """The buffers of at least `THRESHOLD` bytes stay out of the pickle."""
        buffers: list[buffer] = []

        def is_in_band(found: standard.PickleBuffer) -> bool:
            if is_long := found.raw().nbytes >= self.THRESHOLD:
                buffers.append(buffer(found.raw()))
            return not is_long

        protocol = standard.HIGHEST_PROTOCOL
        return self._dumps(obj, protocol, buffer_callback=is_in_band), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


pickle = Pickle()


class _Serialized:
    """Carries an object through the standard pickle as the bytes of the program's own."""

    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (pickle.dumps(self._obj),)


def _loaded(data: Any) -> Any:
    return pickle.loads(data)


def sendable(obj: Any) -> Any:
    return _Serialized(obj) if pickle._is_custom else obj


def snapshot(obj: Any) -> Array:
    """A message that later changes to the object do not reach."""
    return np.frombuffer(standard.dumps(sendable(obj), 5), np.uint8)
