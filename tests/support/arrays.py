"""Test data, and the ways in which it can lie in memory."""

import functools
import math

import ml_dtypes
import numpy as np

import plait

INTEGERS = [np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]
HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
BOOL = np.dtype("bool")

REDUCTIONS = [
    (dtype, op)
    for dtypes, ops in [
        ([*INTEGERS, BOOL], ["sum", "prod", "min", "max", "band", "bor", "bxor"]),
        (FLOATS, ["sum", "prod", "min", "max", "avg"]),
        (COMPLEX, ["sum", "prod", "avg"]),
    ]
    for dtype in dtypes
    for op in ops
]
ONLY_MOVED = [
    np.dtype(description)
    for description in (
        "S3",
        "U5",
        "V7",
        "V100",  # wider than a shrunken slice
        ">i4",
        "datetime64[ns]",
        "timedelta64[s]",
        [("id", "u1"), ("weight", "f8")],
        ml_dtypes.float8_e4m3fn,
    )
]
LAYOUTS = ["contiguous", "misaligned", "strided", "reversed", "transposed", "padded"]
SHARED_LAYOUTS = [f"shared {layout}" for layout in LAYOUTS]

_WINDOWS = 8191


@functools.lru_cache(maxsize=128)
def _pool(length, dtype, op):
    """Random values that up to five ranks can reduce exactly, in whatever order."""
    random = np.random.default_rng(0)
    if dtype == BOOL:
        chance = {"sum": 0.2, "max": 0.2, "bor": 0.2, "prod": 0.8, "min": 0.8, "band": 0.8}
        return random.random(length) < chance.get(op, 0.5)
    if op is None or dtype in INTEGERS:
        bits = np.frombuffer(random.bytes(length * dtype.itemsize), dtype)
        return bits | 1 if op == "prod" else bits  # even factors would wrap to zero
    if op == "prod":
        factors = [1, -2, 1j, 1 + 1j, 2 - 1j] if dtype in COMPLEX else [1, -1, 2, -2, 0.5, 3]
        return random.choice(factors, length).astype(dtype)
    limit = 2 ** (ml_dtypes.finfo(dtype).nmant + 1) // 5
    parts = random.integers(-limit, limit, (2 if dtype in COMPLEX else 1, length))
    return (parts[0] + 1j * parts[1] if dtype in COMPLEX else parts[0]).astype(dtype)


def values(rank, shape, dtype="float32", op="sum", seed=0):
    """A read-only array that differs by rank, position and seed. Any bits if `op` is None."""
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    start = (seed * 7919 + rank * 613) % _WINDOWS
    pool = _pool(1 << (count + _WINDOWS).bit_length(), np.dtype(dtype), op)
    window = pool[start : start + count].reshape(shape)
    window.flags.writeable = False
    return window


def total(ranks, shape, dtype="float32", seed=0):
    return sum(values(rank, shape, dtype, seed=seed) for rank in ranks)


class Guarded:
    """A copy of `content` in the given layout, amid bytes that nothing may change.

    With "shared " before the layout's name, it lies in a shared array.
    """

    def __init__(self, content, layout):
        allocate = plait.empty if layout.startswith("shared ") else np.empty
        self._layout = layout = layout.removeprefix("shared ")
        shape, dtype = content.shape, content.dtype
        if shape and layout in ("strided", "padded"):
            shape = (*shape[:-1], 2 * shape[-1] + 1)
        self._memory = allocate(math.prod(shape) * dtype.itemsize + 129, "uint8")
        self._memory[:] = 0xA5
        offset = 65 if layout == "misaligned" else 64
        order = "F" if layout == "transposed" else "C"
        self.array = np.ndarray(shape, dtype, self._memory, offset, order=order)
        if shape:
            views = {
                "strided": np.s_[..., 1::2],
                "padded": np.s_[..., : content.shape[-1]],
                "reversed": np.s_[::-1],
            }
            self.array = self.array[views.get(layout, ...)]
        self.array[...] = content

    def surroundings_are_intact(self):
        return np.array_equal(self._memory, Guarded(self.array, self._layout)._memory)
