"""The plan of a resharding: what moves, by which method, and at what price."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from plait.cost.bounds import Bound
from plait.cost.model import Profile
from plait.cost.pricing import MAX_BYTES, Price, price_of
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.sharding.definition import Resharding
from plait.sharding.layout import Layout, Shape, shape_of
from plait.sharding.overlay import Overlay
from plait.sharding.programs import METHODS, Share, share_of
from plait.topology import Topology

_MAX_BOXES = 1 << 16
_MAX_PRICED_STEPS = 1 << 17
# Every rank prices every rank's program to choose, so larger plans go by a rule.
_CHOSEN_BY_PRICE_UP_TO = 2048
_MAX_RELAYED_STEPS = 4096
_RELAYED_FROM_BYTES = 64 << 10


def plan(shape: Iterable[int], dtype: Any, src: Layout, dst: Layout) -> Plan:
    """How an array of this whole `shape` gets from one layout to the other. It is cached."""
    if not (isinstance(src, Layout) and isinstance(dst, Layout)):
        raise UsageError(f"src and dst must be Layouts, not {src!r} and {dst!r}")
    return _plan(shape_of(shape), dtype_of(dtype), src, dst)


def dtype_of(given: Any) -> np.dtype[Any]:
    if isinstance(given, np.dtype):
        return given
    name = given if isinstance(given, type) else str(given).removeprefix("torch.")
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    try:
        return np.dtype(name)
    except TypeError:
        raise UsageError(f"unknown dtype {given!r}") from None


class Plan:
    """How an array moves from one layout to another. `plan` makes it."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], src: Layout, dst: Layout) -> None:
        self.shape, self.dtype, self.src, self.dst = shape, dtype, src, dst
        if math.prod(shape) * dtype.itemsize > MAX_BYTES:
            raise UsageError(f"an array of shape {shape} has more than 2**50 bytes")
        self.overlay = Overlay(shape, src, dst)
        self.size = self.overlay.size
        """One more than the highest rank in either layout."""
        self._boxes = self.overlay.most_boxes()
        if self._boxes > _MAX_BOXES:
            raise UsageError(
                f"a rank would have {self._boxes:,} boxes; the limit is {_MAX_BOXES:,}"
            )
        self._shares: dict[tuple[int, int, str], Share] = {}
        self._methods: dict[Topology, str] = {}

    def __repr__(self) -> str:
        return f"<Plan: {self.shape} of {self.dtype} from {self.src!r} to {self.dst!r}>"

    @cached_property
    def digest(self) -> int:
        """Equal in every process."""
        return int.from_bytes(hashlib.blake2b(repr(self).encode(), digest_size=8).digest())

    @cached_property
    def received(self) -> list[int]:
        """The elements that each rank receives in the direct plan."""
        return list(map(self.overlay.received, range(self.size)))

    @cached_property
    def least_received(self) -> int:
        """The elements that all ranks together must receive in any plan."""
        return self.overlay.least_received()

    def share(self, rank: int, method: str = "direct", size: int | None = None) -> Share:
        """One rank's program in a group of `size`, which is built without the others'."""
        if method not in METHODS:
            raise UsageError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
        if (key := (rank, size or self.size, method)) not in self._shares:
            self._shares[key] = share_of(self.overlay, *key)
        return self._shares[key]

    def _steps(self, method: str) -> int:
        """Of one rank, about."""
        overlay = self.overlay
        parts = {"direct": 1, "relayed": overlay.most_targets, "spread": overlay.holders}[method]
        return self._boxes * max(parts, len(overlay.terms))

    def schedule(self, method: str = "direct", size: int | None = None) -> Schedule:
        """The programs of all ranks."""
        size = size or self.size
        if (steps := self._steps(method) * size) > _MAX_PRICED_STEPS:
            raise UsageError(
                f"all ranks have about {steps:,} steps, and plait prices {_MAX_PRICED_STEPS:,}"
            )
        shares = [self.share(rank, method, size) for rank in range(size)]
        return Resharding(self.overlay, shares, self.dtype.itemsize).schedule(method, shares)

    def method(self, topology: Topology) -> str:
        """The cheapest of "direct", "relayed" and "spread"."""
        if topology not in self._methods:
            self._methods[topology] = self._choose(topology)
        return self._methods[topology]

    def _choose(self, topology: Topology) -> str:
        overlay = self.overlay
        reduces = len(overlay.terms) > 1
        can_gain = {
            "direct": True,
            "relayed": overlay.most_targets > 1,
            "spread": overlay.holders > 1,
        }
        methods = [method for method in METHODS if can_gain[method]]
        if (
            len(methods) > 1
            and max(map(self._steps, methods)) * topology.size <= _CHOSEN_BY_PRICE_UP_TO
        ):
            # The margin makes processors whose last bits differ break a tie alike.
            prices = {
                m: self.price(topology, m).seconds * (1 + 1e-6 * i) for i, m in enumerate(methods)
            }
            return min(prices, key=prices.__getitem__)
        is_long = math.prod(self.shape) * self.dtype.itemsize >= _RELAYED_FROM_BYTES
        has_few_givers = len(self.src.ranks) * 2 < len(self.dst.ranks)
        if "relayed" not in methods or not is_long or not (reduces or has_few_givers):
            return "direct"
        return next((m for m in methods[1:] if self._steps(m) <= _MAX_RELAYED_STEPS), "direct")

    def price(self, topology: Topology, method: str | None = None, *, fresh: bool = False) -> Price:
        """The cost model's, by default for the method that runs. `fresh` is for a new output.

        It takes the local arrays to be contiguous and in no cache, so a small array that is moved
        again and again takes less.
        """
        if topology.size < self.size:
            raise UsageError(f"{topology!r} has no rank {self.size - 1}")
        schedule = self.schedule(method or self.method(topology), topology.size)
        assert isinstance(schedule.definition, Resharding)
        nbytes = schedule.definition.longest * self.dtype.itemsize
        bound = Bound(topology.processor.call, "the call itself")
        return price_of(Profile(schedule, topology), nbytes, bound, fresh=fresh)


_plan = lru_cache(maxsize=1024)(Plan)
