"""What to time: the collectives, their sizes, and the rows that come back."""

from __future__ import annotations

import importlib
import re
from typing import Any, NamedTuple

import msgspec
import numpy as np

from plait.errors import UsageError
from plait.formats import load_schedule


class Collective(NamedTuple):
    takes_part: bool = False  # the input is one rank's part of the vector
    gives: str = "in place"  # or a "part" of the vector, or the "whole" of it
    reduces: bool = False
    one_way: bool = False  # some ranks may finish before others start
    bus_passes: int = 0  # busbw is algbw times this times (P-1)/P, or algbw itself for 0


COLLECTIVES = {
    "allreduce": Collective(reduces=True, bus_passes=2),
    "allgather": Collective(takes_part=True, gives="whole", bus_passes=1),
    "reduce_scatter": Collective(gives="part", reduces=True, bus_passes=1),
    "broadcast": Collective(one_way=True),
    "alltoall": Collective(gives="whole", bus_passes=1),
    "reduce": Collective(reduces=True, one_way=True),
    "gather": Collective(takes_part=True, gives="whole", one_way=True, bus_passes=1),
    "scatter": Collective(gives="part", one_way=True, bus_passes=1),
    "scan": Collective(reduces=True, one_way=True),
    "barrier": Collective(),
}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_REALS = ("float16", "bfloat16", "float32", "float64")
_COMPLEX = ("complex64", "complex128")
_DTYPES = (*_REALS, *INTEGERS, *_COMPLEX, "bool")
TORCH_DTYPES = ("int8", "uint8", "int32", "int64", *_REALS)
_NCCL_NAMES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}
_OPERATORS = {
    **dict.fromkeys(("sum", "prod"), _DTYPES),
    **dict.fromkeys(("min", "max"), (*_REALS, *INTEGERS, "bool")),
    "avg": (*_REALS, *_COMPLEX),
    **dict.fromkeys(("band", "bor", "bxor"), (*INTEGERS, "bool")),
}
_MOST_SIZES = 10_000
ARRAYS = ("ordinary", "shared")


class Plan(msgspec.Struct, frozen=True):
    ops: list[str]
    sizes: list[int]
    dtype: str = "float32"
    operator: str = "sum"
    iters: int | None = None
    algorithm: str | None = None
    """A built-in's name, or a schedule's file."""
    root: int | None = None
    """If all calls must have the same."""
    through_torch: bool = False
    """Whether plait is called as a backend of `torch.distributed`."""
    arrays: str = "ordinary"
    """Or "shared", from `plait.empty`."""
    with_limit: bool = False
    """Whether a plain copy is timed after each large size."""

    @property
    def element(self) -> np.dtype[Any]:
        if self.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # it teaches NumPy the name, and can take seconds
        return np.dtype(self.dtype)

    def count(self, op: str, size: int, ranks: int) -> int:
        """The elements in the whole vector, rounded up to split evenly where `op` splits it."""
        if op == "barrier":
            return 0
        unit = 1 if COLLECTIVES[op].gives == "in place" else ranks
        return -(-size // (unit * self.element.itemsize)) * unit

    def counts(self, op: str, ranks: int) -> list[int]:
        return sorted({self.count(op, size, ranks) for size in self.sizes})


class Row(msgspec.Struct):
    """One collective at one size. If any element was wrong, it has no speed."""

    op: str
    bytes: int
    """Of the whole vector. `count` is its elements."""
    count: int
    dtype: str
    operator: str | None
    ranks: int
    algorithm: str
    wrong: int
    """Wrong elements over all calls and ranks."""
    time_us: float | None = None
    """The median over batches of the slowest rank's time a call."""
    p99_us: float | None = None
    """The 99th percentile over single calls, each on its slowest rank."""
    algbw: float | None = None
    busbw: float | None = None
    bound_us: float | None = None
    bound_share: float | None = None
    arrays: str = "ordinary"
    limit_us: float | None = None
    """The time of a plain copy of what must be moved."""
    network: str = ""
    against: dict[str, PeerRow] = {}

    def set_times(self, time_us: float, p99_us: float) -> None:
        passes = COLLECTIVES[self.op].bus_passes
        self.time_us, self.p99_us = time_us, p99_us
        self.bound_share = self.bound_us and self.bound_us / time_us
        self.algbw = self.bytes / time_us / 1e3
        self.busbw = self.algbw * (passes * (self.ranks - 1) / self.ranks if passes else 1)

    @property
    def against_the_fastest(self) -> float | None:
        return min((peer.ratio for peer in self.against.values() if peer.ratio), default=None)

    @property
    def wrong_anywhere(self) -> bool:
        return bool(self.wrong or any(peer.wrong for peer in self.against.values()))


class PeerRow(msgspec.Struct):
    library: str
    wrong: int
    time_us: float | None
    p99_us: float | None
    busbw: float | None
    ratio: float | None  # its time over plait's


def parse_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMG])I?)?B?", text.strip().upper())):
        raise UsageError(f"{text!r} is not a size: expected bytes, such as 8, 4K, 64M or 1G")
    return int(float(match[1]) * (1 << 10 * " KMG".index(match[2] or " ")))


def parse_sizes(
    listed: str | None, smallest: str | None, largest: str | None, factor: int, step: str | None
) -> list[int]:
    if listed is not None:
        if smallest or largest or step:
            raise UsageError("--sizes names every size, so it takes no -b, -e or -i")
        return [parse_bytes(size) for size in listed.split(",")]
    last = parse_bytes(largest or "64M")
    sizes = [parse_bytes(smallest) if smallest else min(8, last)]
    if largest and sizes[0] > last:
        raise UsageError(f"the first size, {smallest}, is above the last, {largest}")
    if step is None:
        while (size := max(1, sizes[-1] * factor)) <= last:
            sizes.append(size)
        return sizes
    if not (stride := parse_bytes(step)) or (last - sizes[0]) // stride > _MOST_SIZES:
        raise UsageError(f"a step of {step} gives more than {_MOST_SIZES} sizes")
    return list(range(sizes[0], last + 1, stride)) or sizes


def require(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")


def parse_arrays(listed: str) -> list[str]:
    kinds = list(dict.fromkeys(map(str.strip, listed.split(","))))
    for kind in kinds:
        require("kind of array", kind, ARRAYS)
    return kinds


def names_a_file(algorithm: str) -> bool:
    return "." in algorithm or "/" in algorithm


def make_plan(
    ops: list[str],
    sizes: list[int],
    dtype: str,
    operator: str,
    iters: int | None,
    algorithm: str | None,
    *,
    through_torch: bool,
    with_limit: bool,
) -> Plan:
    for op in ops:
        require("collective", op, (*COLLECTIVES, "all"))
    named = ops
    ops = list(COLLECTIVES if "all" in ops else dict.fromkeys(ops or ["allreduce"]))
    require("type", dtype := _NCCL_NAMES.get(dtype, dtype), _DTYPES)
    require("operator", operator, tuple(_OPERATORS))
    if dtype not in _OPERATORS[operator]:
        raise UsageError(f"{operator} does not take {dtype}: {', '.join(_OPERATORS[operator])} do")
    if through_torch:
        if algorithm is not None:
            raise UsageError("torch.distributed cannot name an algorithm: drop --torch")
        if dtype not in TORCH_DTYPES:
            raise UsageError(f"--torch does not take {dtype}: {', '.join(TORCH_DTYPES)} do")
        if "scan" in named:
            raise UsageError("torch.distributed has no scan")
        ops = [op for op in ops if op != "scan"]
    root = None
    if algorithm is not None and names_a_file(algorithm):
        schedule = load_schedule(algorithm)
        ops, root = ops if named else [schedule.collective], schedule.root
    return Plan(
        ops, sizes, dtype, operator, iters, algorithm, root, through_torch, with_limit=with_limit
    )
