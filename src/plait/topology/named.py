"""The named topologies. docs/files.md lists them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from plait.errors import UsageError
from plait.topology import families
from plait.topology.options import Options, split_options
from plait.topology.parts import (
    ETHERNET,
    GIGABIT,
    MAX_LINKS,
    NO_PROCESSOR_LIMITS,
    USUAL_CONTENTION,
    Link,
    both_ways,
)

NAMES = (
    *("dgx1", "dgx2", "ring:8", "line:8", "star:8", "full:8", "switch:8", "mesh:4x4", "torus:4x4"),
    *("hypercube:3", "host:8", "cluster:16x8", "rails:4x8", "fattree:4x8x2", "dragonfly:5x4x2"),
)
_MAX_RANKS = 4096
_DGX1_WIDTHS = "02112000 20120100 11020020 12200001 20000211 01002012 00201102 00011220"
# The fewest and the most numbers of a shape, where it is not one.
_NUMBERS = {
    "mesh": (1, 64),
    "torus": (1, 64),
    "cluster": (1, 2),
    "rails": (2, 3),
    "fattree": (1, 3),
    "dragonfly": (2, 3),
}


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
    shape, options = split_options(name)
    if shape.startswith(("dgx", "host:", "cluster:")):
        options.allow()
    if name == "dgx1":
        rows = enumerate(_DGX1_WIDTHS.split())
        widths = {(a, b): int(w) for a, row in rows for b, w in enumerate(row) if w != "0"}
        links = {pair: ETHERNET._replace(bandwidth=w * GIGABIT) for pair, w in widths.items()}
        return {"hosts": range(8), "name": name, "remote": None, "links": links}
    if name.startswith("cluster:") and "@" in name:
        shape, _, speed = name.partition("@")
        return fields_of(shape) | {"name": name, "card": _gigabits(speed, name) * GIGABIT}
    kind, numbers = ("switch", [16]) if name == "dgx2" else _parse(shape)
    if (size := _size(kind, numbers)) > _MAX_RANKS:
        raise UsageError(f"{name} is too large: a named topology has at most {_MAX_RANKS} ranks")
    if kind == "host":
        return {"hosts": [0] * size, "name": name}
    if kind == "cluster":
        return cluster_fields(*numbers)
    fields: dict[str, Any] = {"hosts": range(size), "name": name}
    kinds, is_ethernet = _kinds_of_link(kind, options)
    if not is_ethernet:
        fields["processor"] = NO_PROCESSOR_LIMITS
    if kind == "switch" and is_ethernet:
        return fields | {"card": GIGABIT, "remote": Link(kinds["link"].latency)}
    if kind == "full":
        return fields | {"remote": kinds["link"]}
    cables = list(itertools.islice(_cables(kind, numbers, size), MAX_LINKS // 2 + 1))
    if 2 * len(cables) > MAX_LINKS:
        raise UsageError(f"{name} is too large: a topology has at most {MAX_LINKS:,} links")
    return fields | {"remote": None, "links": both_ways({(a, b): kinds[k] for a, b, k in cables})}


def _kinds_of_link(kind: str, options: Options) -> tuple[dict[str, Link], bool]:
    """By their options' names; and whether they are the usual servers' Ethernet."""
    if kind == "rails":
        options.allow("link", "box", "latency")
        speeds = {"link": options.bandwidth("link", 25e9), "box": options.bandwidth("box", 300e9)}
    elif kind in ("fattree", "dragonfly"):
        options.allow("link", "uplink", "latency")
        speeds = {"link": options.bandwidth("link", 12.5e9)}
        speeds["uplink"] = options.bandwidth("uplink", speeds["link"])
    else:
        options.allow("link", "latency")
        if options.text("link") is None:
            return {"link": Link(options.latency(ETHERNET.latency), GIGABIT)}, True
        speeds = {"link": options.bandwidth("link", GIGABIT)}
    return {key: Link(options.latency(), speed) for key, speed in speeds.items()}, False


def _size(kind: str, numbers: list[int]) -> int:
    if kind == "hypercube":
        return 1 << min(numbers[0], 63)
    if kind == "fattree" and len(numbers) == 1:
        return numbers[0] ** 3 // 4
    return math.prod(numbers[:2] if kind in ("rails", "fattree") else numbers)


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
    fewest, most = _NUMBERS.get(kind, (1, 1))
    if not is_valid or not fewest <= len(words) <= most:
        example = next(each for each in NAMES if each.startswith(kind))
        raise UsageError(f"topology {name!r} needs a positive size, as in {example}")
    return kind, [int(word) for word in words]


def _cables(kind: str, numbers: list[int], size: int) -> Iterable[families.Cable]:
    match kind, numbers:
        case "star", _:
            return ((0, rank, "link") for rank in range(1, size))
        case "switch", _:
            return ((rank, "switch", "link") for rank in range(size))
        case "rails", _:
            return families.rails(*numbers)
        case "fattree", [ports]:
            return families.fat_tree(ports)
        case "fattree", _:
            return families.leaves_and_spines(*numbers)
        case "dragonfly", _:
            return families.dragonfly(*numbers)
    sides = [2] * numbers[0] if kind == "hypercube" else numbers
    return families.grid(sides, wraps=kind in ("ring", "torus"))
