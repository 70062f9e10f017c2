"""The named topologies: a rank a host, joined by links that are multiples of 1 Gbit/s."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from plait.errors import UsageError
from plait.topology.parts import ETHERNET, GIGABIT, USUAL_CONTENTION

NAMES = (
    *("dgx1", "dgx2", "ring:8", "line:8", "star:8", "full:8", "switch:8", "torus:4x4"),
    *("hypercube:3", "host:8", "cluster:16x8"),
)
_MAX_RANKS = 4096
_DGX1_WIDTHS = "02112000 20120100 11020020 12200001 20000211 01002012 00201102 00011220"


def is_name(text: str) -> bool:
    """Whether `text` is meant as a name, valid or not."""
    return text.partition(":")[0] in {name.partition(":")[0] for name in NAMES}


def cluster_fields(hosts: int, ranks_per_host: int = 1, gigabits: float = 10) -> dict[str, Any]:
    return {
        "hosts": [rank // ranks_per_host for rank in range(hosts * ranks_per_host)],
        "name": f"cluster:{hosts}x{ranks_per_host}",
        "card": gigabits * GIGABIT,
        "card_contention": USUAL_CONTENTION,
    }


def fields_of(name: str) -> dict[str, Any]:
    """The arguments of `Topology`."""
    if name == "dgx1":
        rows = enumerate(_DGX1_WIDTHS.split())
        widths = {(a, b): int(w) for a, row in rows for b, w in enumerate(row) if w != "0"}
        links = {pair: ETHERNET._replace(bandwidth=w * GIGABIT) for pair, w in widths.items()}
        return {"hosts": range(8), "name": name, "remote": None, "links": links}
    if name.startswith("cluster:") and "@" in name:
        shape, _, speed = name.partition("@")
        return fields_of(shape) | {"name": name, "card": _gigabits(speed, name) * GIGABIT}
    kind, numbers = ("switch", [16]) if name == "dgx2" else _parse(name)
    size = 1 << min(numbers[0], 63) if kind == "hypercube" else math.prod(numbers)
    if size > _MAX_RANKS:
        raise UsageError(f"{name} is too large: a named topology has at most {_MAX_RANKS} ranks")
    if kind == "host":
        return {"hosts": [0] * size, "name": name}
    if kind == "cluster":
        return cluster_fields(*numbers)
    if kind == "switch":
        return {"hosts": range(size), "name": name, "card": GIGABIT}
    link = ETHERNET._replace(bandwidth=GIGABIT)
    if kind == "full":
        return {"hosts": range(size), "name": name, "remote": link}
    cables = [(a, b) for a, b in _cables(kind, numbers, size) if a != b]
    links = {pair: link for a, b in cables for pair in ((a, b), (b, a))}
    return {"hosts": range(size), "name": name, "remote": None, "links": links}


def _gigabits(speed: str, name: str) -> float:
    if not (speed.replace(".", "", 1).isdecimal() and 1e-3 <= float(speed) <= 1e6):
        raise UsageError(f"topology {name!r} needs its cards' Gbit/s, as in cluster:16x8@25")
    return float(speed)


def _parse(name: str) -> tuple[str, list[int]]:
    kind, _, shape = name.partition(":")
    if not is_name(name) or kind.startswith("dgx"):
        raise UsageError(f"unknown topology {name!r}; the names are like {', '.join(NAMES)}")
    words = shape.split("x")
    is_valid = all(word.isdecimal() and len(word) < 10 and int(word) > 0 for word in words)
    if not is_valid or len(words) > {"torus": 12, "cluster": 2}.get(kind, 1):
        example = next(each for each in NAMES if each.startswith(kind))
        raise UsageError(f"topology {name!r} needs a positive size, as in {example}")
    return kind, [int(word) for word in words]


def _cables(kind: str, numbers: list[int], size: int) -> Iterable[tuple[int, int]]:
    if kind == "line":
        return ((rank - 1, rank) for rank in range(1, size))
    if kind == "star":
        return ((0, rank) for rank in range(1, size))
    # A ring is a torus of one dimension, and a hypercube one whose sides are 2.
    sides = [2] * numbers[0] if kind == "hypercube" else numbers
    strides = [math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
    return (
        (rank, rank + stride if (rank // stride + 1) % side else rank - (side - 1) * stride)
        for rank in range(size)
        for side, stride in zip(sides, strides, strict=True)
    )
