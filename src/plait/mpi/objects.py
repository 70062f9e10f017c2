"""The collectives on objects. Every rank gets copies, also of what it gave itself.

A reduction gathers every rank's object first, unless they are long NumPy arrays of one shape under
`SUM` or `PROD`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pickle import loads
from typing import Any, NamedTuple

import numpy as np

import plait
from plait import _engine
from plait.calls.dispatch import KIND
from plait.calls.pickles import decode
from plait.mpi.base import Base
from plait.mpi.collectives import checked_root
from plait.mpi.operators import PROD, SUM, Binary, Op
from plait.mpi.pickling import pickle, sendable

_LONG_BYTES = 1 << 15
_BROADCAST = KIND["broadcast"]


class _LongArray(NamedTuple):
    """Goes first in an array's place. If all are alike, no rank need hold every rank's array."""

    shape: tuple[int, ...]
    dtype: str


def _announced(obj: Any, op: Op) -> _LongArray | None:
    is_long = type(obj) is np.ndarray and obj.nbytes >= _LONG_BYTES and obj.dtype.isnative
    if is_long and obj.dtype.kind in "iufc" and op in (SUM, PROD):
        return _LongArray(obj.shape, obj.dtype.str)
    return None


def _in_pairs(combine: Binary, values: list[Any]) -> Any:
    """As a binomial tree combines them, so that sums of floats round as they do in mpi4py."""
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2]), *values[len(values) & ~1 :]]
    return values[0]


class Objects(Base):
    __slots__ = ()

    def _root(self, root: int) -> int:
        size = self._group.size
        if type(root) is int and 0 <= root < size:
            return root
        with self._refusing("its root"):
            return checked_root(root, size)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        group = self._group
        try:
            if type(root) is not int or not 0 <= root < group.size:
                root = self._root(root)
            if root != group.rank:
                return group.broadcast_object(None, root=root)
            # Pickled here, so that the root's own copy needs no second pickle.
            try:
                message = _engine.encode_object(sendable(obj) if pickle._is_custom else obj)
            except Exception:
                return group.broadcast_object(sendable(obj), root=root)  # which tells all why
            program, handle = self._live.own_broadcast, group._communicator
            _engine.run_on_objects(group, handle, _BROADCAST, program, [message], None, root, 0.0)
            return loads(message) if type(message) is bytes else decode(np.concatenate(message))
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def allgather(self, sendobj: Any) -> Any:
        try:
            return self._group.allgather_object(sendable(sendobj) if pickle._is_custom else sendobj)
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        try:
            return self._group.gather_object(sendable(sendobj), root=self._root(root))
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def scatter(self, sendobj: Sequence[Any] | None, root: int = 0) -> Any:
        group = self._group
        try:
            objects = _each_sendable(sendobj) if self._root(root) == group.rank else None
            return group.scatter_object(objects, root=root)
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def alltoall(self, sendobj: Sequence[Any]) -> Any:
        try:
            return self._group.alltoall_object(_each_sendable(sendobj))
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def allreduce(self, sendobj: Any, op: Op = SUM) -> Any:
        long = _announced(sendobj, op)
        values = Objects.allgather(self, long or sendobj)
        if _LongArray in map(type, values):
            if all(type(value) is _LongArray and value == long for value in values):
                return self._on_arrays("allreduce", sendobj, op)
            values = Objects.allgather(self, sendobj)
        return _in_pairs(op._live.on_objects if isinstance(op, Op) else op, values)

    def reduce(self, sendobj: Any, op: Op = SUM, root: int = 0) -> Any:
        root, long = self._root(root), _announced(sendobj, op)
        if Objects.allgather(self, long).count(long) == self._group.size and long:
            return self._on_arrays("reduce", sendobj, op, root=root)
        values = Objects.gather(self, sendobj, root)
        return None if values is None else _in_pairs(op, values)

    def _on_arrays(self, method: str, array: Any, op: Op, **root: int) -> Any:
        try:
            out = np.empty(array.shape, array.dtype)
            return getattr(self._group, method)(array, op=op._name, out=out, **root)
        except plait.Error as error:
            raise self._report(error) from None

    def scan(self, sendobj: Any, op: Op = SUM) -> Any:
        return functools.reduce(op, Objects.allgather(self, sendobj)[: self._group.rank + 1])

    def exscan(self, sendobj: Any, op: Op = SUM) -> Any:
        lower = Objects.allgather(self, sendobj)[: self._group.rank]
        return functools.reduce(op, lower) if lower else None


def _each_sendable(objects: Any) -> Any:
    """What is no sequence goes to the group as it is, which refuses it on all ranks."""
    return [sendable(obj) for obj in objects] if isinstance(objects, Iterable) else objects
