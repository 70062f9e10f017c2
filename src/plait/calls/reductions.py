"""The buffers of a reduction, whatever its operator: a kernel's, a pair's, or the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.calls import blocks, dtypes, scalars
from plait.calls.blocks import Blocks
from plait.calls.operands import Array, Operand
from plait.errors import UsageError

Operator: TypeAlias = str | Callable[[Any, Any], Any]

_LOGICAL = ("land", "lor", "lxor")
_WITH_PLACE = ("minloc", "maxloc")
_SCANS = ("scan", "exscan")


class Reduction(NamedTuple):
    """One rank's call of a collective that reduces."""

    name: str
    rank: int
    size: int
    root: int
    counts: list[int] | None

    def by_name(self, x: Any, out: Any, op: object) -> Blocks:
        op = op if isinstance(op, str) else None  # it is refused later, with the choices
        is_scalar = scalars.is_scalar(x)
        held = scalars.held(x, op, self.size) if is_scalar else x
        data = self._blocks(held, out)
        if op in _WITH_PLACE:
            return self._with_places(data, x if is_scalar and out is None else None, op)
        # A result of one term passes no kernel, which would have made it 0 or 1.
        if op in _LOGICAL and (self.size == 1 or self.name in _SCANS):
            source = data.data
            if source.dtype.kind in "iu":
                truths = (source.joined() != 0).astype(source.dtype)
                data.source, data.in_place = Operand(truths, "x", writable=False), False
        if is_scalar and out is None and data.target and data.target.given is held:
            data.finish = lambda: scalars.like(x, held)
        return data

    def by_function(self, x: Any, out: Any, function: Callable[..., Any]) -> tuple[str, Blocks]:
        """The collective that brings each rank the terms of its result, and its buffers."""
        is_scalar = scalars.is_scalar(x)
        asked = self._blocks(scalars.held(x) if is_scalar else x, out)
        carrier, data = self._terms(asked.data.joined())
        data.mark(f"for {self.name} with a function")
        count = {"scan": self.rank + 1, "exscan": self.rank}.get(self.name, self.size)

        def fold() -> Any:
            if not (asked.target and data.target):
                return None
            stack = data.target.arrays[0]
            if carrier == "alltoall":
                stack = stack.reshape(self.size, len(stack) // self.size, *stack.shape[1:])
            terms = [stack[rank, ...] for rank in range(count)]
            if is_scalar and out is None and carrier != "alltoall":
                return functools.reduce(function, (scalars.like(x, term) for term in terms))
            return asked.target.assign(functools.reduce(_checked(function), terms))

        data.finish = fold
        return carrier, data

    def _blocks(self, x: Any, out: Any) -> Blocks:
        if self.name == "reduce_scatter":
            return blocks.scattered(x, out, self.counts, self.rank, self.size)
        has_output = {"reduce": self.rank == self.root, "exscan": self.rank > 0}.get(
            self.name, True
        )
        return blocks.whole(x, out, has_output=has_output)

    def _terms(self, own: Array) -> tuple[str, Blocks]:
        if self.name == "reduce_scatter":
            received = self.counts and [self.counts[self.rank]] * self.size
            return "alltoall", blocks.exchanged(
                own, None, self.counts, received, self.rank, self.size
            )
        is_rooted = self.name == "reduce"
        has_output = not is_rooted or self.rank == self.root
        data = blocks.gathered(own, None, None, True, self.rank, self.size, has_output=has_output)
        return "gather" if is_rooted else "allgather", data

    def _with_places(self, asked: Blocks, scalar: object, op: str) -> Blocks:
        """The kernels know one layout of a pair for each kind of value, so the pairs are copied."""
        given = asked.data.joined()
        fields = given.dtype.names
        if fields and (len(fields) != 2 or not np.can_cast(given.dtype[1], np.int64)):
            raise UsageError(
                f"op {op!r} needs two fields, a value and its place as an integer that fits int64, "
                f"but x has dtype {given.dtype}"
            )
        values, places = (given[field] for field in fields) if fields else (given, self.rank)
        pairs = np.zeros(given.shape, dtypes.placed(given.dtype[0] if fields else given.dtype, op))
        pairs["value"], pairs["place"] = values, places
        data = self._blocks(pairs, None)
        data.mark(f"of {given.dtype[0] if fields else given.dtype}")

        def take_apart() -> Any:
            if not (asked.target and data.target):
                return None
            found = data.target.arrays[0]
            if fields:
                result = asked.target.assign(found[["value", "place"]])
                return result if scalar is None else result[()]
            result = asked.target.assign(found["value"])
            if scalar is None or result.ndim:
                return result, found["place"].reshape(asked.target.shape).copy()
            return scalars.like(scalar, result), int(found["place"])

        data.finish = take_apart
        return data


def _checked(function: Callable[..., Any]) -> Callable[[Array, Array], Array]:
    def combine(first: Array, second: Array) -> Array:
        returned = function(first, second)
        result = np.asarray(returned)
        if result.shape != first.shape or not np.can_cast(result.dtype, first.dtype, "same_kind"):
            found = "None" if returned is None else f"shape {result.shape} of {result.dtype}"
            raise UsageError(
                f"op must return an array like its arguments, of shape {first.shape} and dtype "
                f"{first.dtype}, but it returned {found}"
            )
        return result.astype(first.dtype, copy=False)

    return combine
