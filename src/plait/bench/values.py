"""Inputs that differ by rank, position and call, and the results that they must give.

Each rank repeats a random row of prime length, shifted by one at every call. So every result is a
repeated row too, and checking it needs no second buffer. The values are integers small enough for
a reduction to be exact in any order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_PERIOD = 4093
_ROWS_AT_ONCE = 64
_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def _mantissa_bits(dtype: np.dtype[Any]) -> int:
    return 7 if dtype.name == "bfloat16" else int(np.finfo(dtype).nmant)


def _rows(dtype: np.dtype[Any], operator: str, ranks: int) -> Array:
    random, shape = np.random.default_rng(0), (ranks, _PERIOD)
    if dtype.kind == "b":
        rare = random.random(shape) < 1 / max(2, ranks)
        return ~rare if operator in ("prod", "min", "band") else rare
    exact = np.iinfo(dtype).max if dtype.kind in "iu" else 2 ** _mantissa_bits(dtype)
    exact = min(int(exact), 1 << 23)
    values = random.integers(1, exact, shape, endpoint=True)
    owned = (np.arange(_PERIOD) - np.arange(ranks)[:, None]) % ranks
    if operator == "prod":
        signs = random.choice([1] if dtype.kind == "u" else [-1, 1], shape)
        values = np.where(owned == 0, values // 2, np.where(owned == 1, 2, 1)) * signs
    elif operator in ("sum", "avg"):
        values = (values % max(1, exact // ranks) + 1) * (owned < exact)
    if dtype.kind == "c" and operator != "prod":
        return np.asarray(values + 1j * values[:, ::-1], dtype)
    return values.astype(dtype)


def _pieces(x: Array, row: Array, shift: int) -> Iterator[tuple[Array, Array]]:
    """Pair parts of `x` with what they hold when it repeats `row`, starting at `shift`."""
    window = row[shift % _PERIOD :][:_PERIOD]
    whole = x.size - x.size % _PERIOD
    for start in range(0, whole, _ROWS_AT_ONCE * _PERIOD):
        yield x[start : min(whole, start + _ROWS_AT_ONCE * _PERIOD)].reshape(-1, _PERIOD), window
    yield x[whole:], window[: x.size - whole]


class Values:
    def __init__(self, dtype: np.dtype[Any], operator: str, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._inputs = np.tile(_rows(dtype, operator, ranks), 2)  # twice, so a shift is a slice
        self._prefixes = _FUNCTIONS[operator].accumulate(self._inputs, dtype=dtype)
        self._tolerance = 0.0
        if operator == "avg":  # a division, which may be a multiplication by the reciprocal
            self._prefixes = self._prefixes / np.arange(1.0, ranks + 1)[:, None]
            self._tolerance = 2 * 2.0 ** -_mantissa_bits(dtype)

    def fill(self, x: Array, turn: int) -> None:
        for piece, values in _pieces(x, self._inputs[self._rank], turn):
            piece[...] = values

    def count_wrong(self, op: str, x: Array, y: Array, turn: int, root: int) -> int:
        """Count this rank's wrong elements after a call whose inputs were filled for `turn`."""
        if op in ("reduce", "gather") and self._rank != root:
            return 0
        part = y.size // self._ranks
        match op:
            case "allreduce" | "reduce":
                return self._differences(x, self._prefixes[-1], turn, self._tolerance)
            case "scan":
                return self._differences(x, self._prefixes[self._rank], turn, self._tolerance)
            case "reduce_scatter":
                shift = turn + self._rank * y.size
                return self._differences(y, self._prefixes[-1], shift, self._tolerance)
            case "broadcast":
                return self._differences(x, self._inputs[root], turn)
            case "scatter":
                return self._differences(y, self._inputs[root], turn + self._rank * y.size)
            case "allgather" | "gather" | "alltoall":
                shift = turn + (self._rank * part if op == "alltoall" else 0)
                blocks = zip(y.reshape(self._ranks, part), self._inputs, strict=True)
                return sum(self._differences(block, row, shift) for block, row in blocks)
        return 0

    @staticmethod
    def _differences(x: Array, row: Array, shift: int, tolerance: float = 0.0) -> int:
        right = 0
        for got, expected in _pieces(x, row, shift):
            same = (
                abs(got - expected) <= tolerance * abs(expected) if tolerance else got == expected
            )
            right += int(np.count_nonzero(same))
        return x.size - right
