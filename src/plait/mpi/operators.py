"""`Op`, on buffers and on objects."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from plait.calls.operands import Array
from plait.mpi import layouts, regions
from plait.mpi.buffers import buffer
from plait.mpi.constants import ERR_OP
from plait.mpi.datatypes import Datatype
from plait.mpi.errors import invalid
from plait.mpi.handles import Reference

Binary = Callable[[Any, Any], Any]


@dataclasses.dataclass(eq=False)
class Operator:
    on_objects: Binary
    name: str | None = None
    """What plait calls it."""
    on_arrays: Binary | None = None
    function: Callable[[Any, Any, Datatype | None], Any] | None = None
    """The user's."""
    commutes: bool = True


class Op(Reference[Operator]):
    """How a reduction combines two values. The first is from the lower ranks."""

    __slots__ = ("_name",)
    _ERROR_CLASS = ERR_OP

    def _refer_to(self, state: Operator | None) -> None:
        self._state = state
        self._name = state.name if state else None

    def __call__(self, x: Any, y: Any) -> Any:
        return self._live.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """`function(inbuf, inoutbuf, datatype)`. On objects it returns, and the last is None."""
        return cls._of(Operator(lambda x, y: function(x, y, None), None, None, function, commute))

    def Is_commutative(self) -> bool:
        return self._live.commutes

    is_commutative = property(Is_commutative)
    is_predefined = property(lambda self: self._predefined_name() is not None)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        source = regions.whole(inbuf, writable=False)
        target = regions.whole(inoutbuf, writable=True)
        check_alike(source, target)
        combine = self._live.on_arrays or self._on_buffers(inoutbuf, target)
        with np.errstate(all="ignore"):
            target.fill(combine(source.copy(), target.copy()))

    def _on_buffers(self, spec: Any, region: regions.Region) -> Any:
        """The `op` of a `plait.Group`, for elements like those of this buffer."""
        state = self._live
        if state.name in ("land", "lor", "lxor") and region.element.kind not in "biu":
            return state.on_arrays
        if state.name is not None:
            return state.name if region.count else "sum"
        if state.function is None:
            raise invalid(ERR_OP, f"{self!r} is not defined for buffers")
        datatype = regions.Spec(spec, writable=False).datatype
        return _on_packed(state.function, Datatype(datatype))  # which `Free` leaves alone


def check_alike(source: regions.Region, target: regions.Region) -> None:
    if (source.count, source.element) != (target.count, target.element):
        raise invalid(
            ERR_OP,
            f"the buffers of a reduction differ: {source.count} of {source.element}, "
            f"and {target.count} of {target.element}",
        )


def _on_packed(function: Callable[[Any, Any, Datatype], Any], datatype: Datatype) -> Binary:
    """The user's function expects its arguments to be laid out as the datatype says."""
    typemap = datatype._live
    low, high = layouts.bounds(typemap.layout)

    def laid_out(values: Array, count: int) -> buffer:
        before = max(-low, 0)
        end = before + count * typemap.extent
        memory = np.zeros(end + max(high - typemap.extent, 0), np.uint8)[before:end]
        regions.whole([memory, count, datatype], writable=True).fill(values.reshape(-1))
        return buffer(memory)

    def combine(lower: Array, higher: Array) -> Array:
        if not higher.size:
            return higher
        count = higher.nbytes // layouts.nbytes(typemap.layout)
        result = laid_out(higher, count)
        function(laid_out(lower, count), result, datatype)
        return regions.whole([result, count, datatype], writable=False).copy().reshape(higher.shape)

    return combine


def _located(is_better: Binary) -> tuple[Binary, Binary]:
    """For pairs of a value and its place. A tie goes to the lower place."""

    def on_objects(x: Any, y: Any) -> Any:
        (a, i), (b, j) = x, y
        return (b, j) if is_better(b, a) or (not is_better(a, b) and j < i) else (a, i)

    def on_arrays(x: Array, y: Array) -> Array:
        a, b = x["value"], y["value"]
        return np.where(is_better(b, a) | ((a == b) & (y["index"] < x["index"])), y, x)

    return on_objects, on_arrays


def _logical(ufunc: np.ufunc) -> Binary:
    return lambda x, y: ufunc(x, y).astype(x.dtype)


def _predefined(name: str, on_objects: Binary, on_arrays: Binary) -> Op:
    return Op._predefined(name, Operator(on_objects, name.lower(), on_arrays))


OP_NULL = Op._predefined("OP_NULL", None)
SUM = _predefined("SUM", operator.add, np.add)
PROD = _predefined("PROD", operator.mul, np.multiply)
MAX = _predefined("MAX", max, np.maximum)
MIN = _predefined("MIN", min, np.minimum)
BAND = _predefined("BAND", operator.and_, np.bitwise_and)
BOR = _predefined("BOR", operator.or_, np.bitwise_or)
BXOR = _predefined("BXOR", operator.xor, np.bitwise_xor)
LAND = _predefined("LAND", lambda x, y: bool(x) and bool(y), _logical(np.logical_and))
LOR = _predefined("LOR", lambda x, y: bool(x) or bool(y), _logical(np.logical_or))
LXOR = _predefined("LXOR", lambda x, y: bool(x) != bool(y), _logical(np.logical_xor))
MAXLOC = _predefined("MAXLOC", *_located(operator.gt))
MINLOC = _predefined("MINLOC", *_located(operator.lt))
REPLACE = Op._predefined("REPLACE", Operator(lambda x, y: y, commutes=False))
NO_OP = Op._predefined("NO_OP", Operator(lambda x, y: x, commutes=False))
