"""The cheapest candidate at every size, from facts that are the same on all ranks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait.cost.candidate import Candidate
from plait.cost.candidates import candidates, growth_of, objection
from plait.cost.model import Profile
from plait.cost.tuning import ANY_SIZE, Platform
from plait.schedule import Schedule
from plait.topology import Topology

_BLOCK_BYTES = np.array([n << power for power in range(36) for n in (4, 5, 6, 7)], float)
# Candidates that differ only by rounding errors must not alternate from size to size.
_TIE = 1e-6


class Choice(NamedTuple):
    candidate: Candidate
    least: int
    most: int
    """It is the choice for blocks of `least` to `most` bytes."""


def choose(
    collective: str,
    topology: Topology,
    block_bytes: int,
    *,
    platform: Platform,
    half: bool = False,
    widens: bool = False,
    root: int = 0,
    schedules: Sequence[Schedule] = (),
) -> Choice:
    """`half` is for float16 and bfloat16. `widens` says that partial results travel as float32."""
    fitting = tuple(s for s in schedules if (s.collective, s.size) == (collective, topology.size))
    # On a regular topology, one root's crossovers serve for all.
    priced_root = 0 if topology.is_regular and not fitting else root
    must_round_once = half and platform.one_machine
    least = 0
    widens = widens and not must_round_once
    table = _table(collective, topology, platform, must_round_once, widens, priced_root, fitting)
    for most, index in table:
        if block_bytes <= most:
            every = candidates(collective, topology, root, fitting, platform.multicast)
            return Choice(every[index], least, most)
        least = most + 1
    raise AssertionError("every table ends with ANY_SIZE")


@lru_cache(maxsize=256)
def _table(
    collective: str,
    topology: Topology,
    platform: Platform,
    must_round_once: bool,
    widens: bool,
    root: int,
    schedules: tuple[Schedule, ...],
) -> list[tuple[int, int]]:
    """The number of the candidate for blocks of up to each number of bytes."""
    if topology.size == 1:
        return [(ANY_SIZE, 0)]
    every = candidates(collective, topology, root, schedules, platform.multicast)
    times = np.full((len(every), len(_BLOCK_BYTES)), np.inf)
    for index, candidate in enumerate(every):
        if not objection(candidate, must_round_once=must_round_once):
            growth = growth_of(candidate, widens=widens)
            parts = Profile(candidate, topology, platform).parts(growth * _BLOCK_BYTES)
            times[index] = parts.sum(0) * (1 + _TIE * index)
    winners = times.argmin(0)
    table = []
    for at in np.flatnonzero(np.diff(winners)):
        before, after = times[winners[at + 1], at : at + 2] - times[winners[at], at : at + 2]
        low, high = _BLOCK_BYTES[at : at + 2]
        # Quantised, so that ranks whose floating-point results differ slightly still agree.
        share = round(64 * before / (before - after)) / 64
        table.append((int(low + share * (high - low)), int(winners[at])))
    return [*table, (ANY_SIZE, int(winners[-1]))]
