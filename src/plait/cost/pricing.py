"""The price of one call: its time, its parts, its bottleneck and its bound."""

from typing import NamedTuple

import numpy as np

from plait.cost.bounds import Bound, lower_bound
from plait.cost.candidate import Candidate
from plait.cost.candidates import laid, named
from plait.cost.model import Profile
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES, collective_named
from plait.topology import Topology

MAX_BYTES = 1 << 50


class Price(NamedTuple):
    """The seconds of one call among many in a row. The four parts add up to them."""

    seconds: float
    """The predicted time of the call."""
    latency: float
    wire: float
    copy: float
    reduce: float
    bottleneck: str
    bound: Bound
    """What no schedule for the collective can beat on this topology."""


def price_of(
    profile: Profile, nbytes: int, bound: Bound, *, strided: bool = False, fresh: bool = False
) -> Price:
    block_bytes = np.array([nbytes / profile.blocks])
    latency, wire, copy, reduce = profile.parts(block_bytes, strided=strided, fresh=fresh)[
        :, 0
    ].tolist()
    if latency >= max(wire, copy + reduce):
        bottleneck = f"the latency of {profile.rounds} round{'s' * (profile.rounds != 1)}"
    elif wire >= copy + reduce:
        bottleneck = next(iter(profile.wires())).name
    else:
        bottleneck = profile.busiest_core()[0]
    return Price(latency + wire + copy + reduce, latency, wire, copy, reduce, bottleneck, bound)


def check_size(nbytes: object) -> int:
    if not isinstance(nbytes, int | np.integer) or not 0 <= nbytes <= MAX_BYTES:
        raise UsageError(f"the size must be a whole number of bytes up to 2**50, not {nbytes!r}")
    return int(nbytes)


def price(
    schedule: Schedule | str,
    topology: Topology,
    nbytes: int,
    *,
    collective: str | None = None,
    root: int = 0,
    strided: bool = False,
    fresh: bool = False,
    shared: bool = False,
) -> Price:
    """Price a schedule, or a built-in algorithm of `collective`, for a whole vector of `nbytes`.

    With `strided` the arrays are not contiguous, and with `fresh` the output is new memory.
    With `shared`, every rank's arrays are those of `plait.empty`.

    A built-in on more than 8 ranks is priced from a few that stand for the rest. The tests hold
    that within 5% where all ranks are alike, and within a factor of 2.2 elsewhere. With unequal
    links it is priced in full up to 64 ranks, and above that as on an even network of about the
    same capacity.
    """
    candidate: Candidate
    if not isinstance(schedule, str):
        candidate = laid(schedule, topology)
    elif collective is None:
        raise UsageError(f"{schedule!r} names an algorithm, so say of which collective=")
    else:
        collective_named(collective).check_group(topology.size, root)
        candidate = named(schedule, collective, topology, root)
    profile = Profile(candidate, topology, shared=shared)
    nbytes, bound = check_size(nbytes), Bound(topology.processor.call, "the call itself")
    if candidate.collective in COLLECTIVES:
        bound = lower_bound(candidate.collective, topology, nbytes, candidate.root, shared=shared)
    return price_of(profile, nbytes, bound, strided=strided, fresh=fresh)
