"""The figures by which a user judges a plan."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from plait.cost.pricing import Price
from plait.errors import UsageError
from plait.schedule.steps import Peer
from plait.sharding.layout import Layout
from plait.sharding.planning import Plan, plan
from plait.sharding.programs import Share
from plait.topology import Topology


class Report(NamedTuple):
    plan: Plan
    topology: Topology
    method: str
    price: Price
    received: list[int]
    """Bytes, by rank."""
    peak_bytes: int
    """The largest output. Beside it a plan needs only the transports' fixed buffers."""
    gathered: tuple[float, int] | None
    """The seconds and the peak of gathering the whole array and then copying a part of it."""


def report_on(whole: Plan, topology: Topology) -> Report:
    method, item = whole.method(topology), whole.dtype.itemsize
    price = whole.price(topology, method)
    shares = (whole.share(rank, method, topology.size) for rank in range(whole.size))
    peak = max(math.prod(whole.dst.box(whole.shape, rank)[1]) for rank in whole.dst.ranks) * item
    everywhere = Layout(whole.dst.mesh, ["R"] * len(whole.dst.mesh), whole.dst.ranks)
    gathered = None
    with contextlib.suppress(UsageError):  # a Partial that is kept cannot be had back
        ends = (whole.src, everywhere), (everywhere, whole.dst)
        seconds = sum(
            plan(whole.shape, whole.dtype, *pair).price(topology).seconds for pair in ends
        )
        gathered = seconds, math.prod(whole.shape) * item + peak
    return Report(
        whole, topology, method, price, [_received(s) * item for s in shares], peak, gathered
    )


def _received(share: Share) -> int:
    blocks = share.inputs, share.outputs
    return sum(
        blocks[step.like[0].buffer][step.like[0].number].elements
        for lane in share.program.phases[0]
        for step in share.program.unroll(lane)
        for source in step.sources
        if isinstance(source, Peer)
    )
