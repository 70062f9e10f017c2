"""Refuses the parts of a topology that make no sense."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from plait.errors import UsageError
from plait.topology.parts import TIMES, Link, Node, Processor, Rate, Shared

_LARGEST = 1e100  # sums and products of such numbers stay finite


def check_switch(name: str) -> None:
    if not name.strip() or name.isdecimal():
        raise UsageError(f"a switch needs a name that is not a number, unlike {name!r}")


def check_link(source: Node, target: Node, link: Link, size: int) -> None:
    what = f"link {source}→{target}"
    _check_ranks(what, (end for end in (source, target) if not isinstance(end, str)), size)
    if source == target:
        kind = "switch" if isinstance(source, str) else "rank"
        raise UsageError(f"{what} joins a {kind} to itself")
    check_numbers(what, link)


def check_shared(shared: Shared, size: int) -> None:
    what = f"shared {shared.name!r}"
    if not shared.sources or not shared.targets:
        raise UsageError(f"{what} needs ranks on both sides")
    _check_ranks(what, shared.sources | shared.targets, size)
    check_number(f"{what}: bandwidth", shared.bandwidth, is_rate=True)
    check_number(f"{what}: burst", shared.burst, is_rate=False)


def _check_ranks(what: str, ranks: Iterable[int], size: int) -> None:
    for rank in ranks:
        if not 0 <= rank < size:
            raise UsageError(f"{what}: {rank} is not one of the ranks 0 to {size - 1}")


def cores_of_each(machines: Sequence[int], cores: int | Sequence[int] | None) -> tuple[int, ...]:
    ranks = Counter(machines)
    if cores is None:
        return tuple(ranks.values())
    if isinstance(cores, int):
        counts = (cores,) * len(ranks)
    elif all(0 <= machine < len(cores) for machine in ranks):
        counts = tuple(cores[machine] for machine in ranks)
    else:
        raise UsageError(f"cores has {len(cores)} entries, but there is a machine {max(ranks)}")
    if min(counts, default=1) < 1:
        raise UsageError(f"a machine has at least one core, not {min(counts)}")
    if max(counts, default=1) > _LARGEST:
        raise UsageError(f"cores must be at most {_LARGEST:g}")
    return counts


def check_numbers(what: str, part: Link | Processor) -> None:
    for field, value in part._asdict().items():
        is_rate = field not in (*TIMES, "burst")
        check_number(f"{what}: {field}", value, is_rate=is_rate)


def check_number(what: str, value: Rate, *, is_rate: bool) -> None:
    if isinstance(value, tuple) and is_rate:
        sizes = [size for size, _ in value]
        if not sizes or sizes != sorted(set(sizes)) or not 0 <= sizes[0] <= sizes[-1] < math.inf:
            raise UsageError(f"{what} needs points [bytes, rate] in rising order of bytes")
        for _, rate in value:
            check_number(what, rate, is_rate=True)
    elif not isinstance(value, int | float):
        raise UsageError(f"{what} must be a number, not {value!r}")
    elif is_rate and not value >= 1:
        raise UsageError(f"{what} must be at least 1 byte a second, not {value}")
    elif not is_rate and not 0 <= value < math.inf:
        raise UsageError(f"{what} must be zero or more, not {value}")
    elif _LARGEST < value < math.inf:
        raise UsageError(f"{what} must be at most {_LARGEST:g}")
