"""Renumbers a schedule's ranks so that its links land on a topology's links of the same width."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from plait.cost.model import Profile
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.relabelling import relabelled
from plait.topology import Topology
from plait.topology.embedding import Embedder
from plait.topology.widths import Pair, bandwidths

_MAX_RANKS = 256
_MAX_COMPARISONS = 1 << 21  # of a width with a link, in the whole search
_WORTHWHILE = 1.02
_JUDGED_AT = np.array([float(64 << 20)])


@lru_cache(maxsize=256)
def mapped(schedule: Schedule, topology: Topology) -> Schedule:
    """The schedule itself, unless it has wiring of its own and another numbering is faster.

    The root keeps its number, and a reduction may add in another order. Scans and custom
    collectives are not mapped.
    """
    places = placement(schedule, topology)
    if places is None:
        return schedule
    programs = sorted(relabelled(program, places) for program in schedule.programs)
    moved = Schedule(schedule.name, schedule.definition, programs, schedule.root)
    moved.places, moved.byte_range = places, schedule.byte_range
    before, after = (Profile(each, topology).parts(_JUDGED_AT).sum() for each in (schedule, moved))
    return moved if after * _WORTHWHILE < before else schedule


def placement(schedule: Schedule, topology: Topology) -> tuple[int, ...] | None:
    """A numbering of the ranks that speeds up the schedule's slowest link, if one is found."""
    wiring, size = schedule.wiring, schedule.size
    has_order = schedule.collective == "scan" or schedule.collective not in COLLECTIVES
    if not wiring or has_order or not 2 < size == topology.size <= _MAX_RANKS:
        return None
    speeds = bandwidths(topology)
    as_it_is = min(speeds.get(pair, 0) / width for pair, width in wiring.items())
    kinds = set(wiring.values())
    # A count, not a clock, so that all ranks give up at the same point.
    attempts = _MAX_COMPARISONS // max(len(kinds) * len(speeds), 1)
    if not attempts:
        return None
    ratios = {speed / width for speed in set(speeds.values()) for width in kinds}
    better = sorted(ratio for ratio in ratios if ratio > as_it_is * _WORTHWHILE)
    pinned = {schedule.root: schedule.root} if schedule.definition.rooted else {}

    def wide_enough(width: int, ratio: float) -> list[Pair]:
        return [pair for pair, speed in speeds.items() if speed / width >= ratio]

    best = None
    while better and attempts:
        attempts -= 1
        middle = len(better) // 2
        embedder = Embedder(size, wiring, {k: wide_enough(k, better[middle]) for k in kinds})
        if found := next(embedder.embeddings(pinned), None):
            best, better = found, better[middle + 1 :]
        else:
            better = better[:middle]
    return best
