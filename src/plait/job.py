"""This process's part in one job: the engine's endpoint, and the groups that are open on it."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait import _engine, hosts
from plait.calls.dispatch import Dispatcher
from plait.calls.programs import Place
from plait.cost.tuning import Shape, most_per_host
from plait.errors import Error
from plait.knowledge import Knowledge
from plait.settings import Settings
from plait.topology import Topology

if TYPE_CHECKING:
    from plait.multicast.service import Service

# How long the last group's `close` waits for a peer to take what was sent to it.
_LINGER_SECONDS = 30.0


def shape_of(cards: Sequence[hosts.Card], settings: Settings, topology: Topology) -> Shape:
    one_host = hosts.on_one_host(cards)
    return Shape(
        size=len(cards),
        shares_memory=settings.shares_memory and one_host,
        one_machine=one_host,
        peer_memory=settings.peer_memory == "auto",
        intel=_engine.IS_INTEL and one_host,
        early_zen=_engine.IS_EARLY_ZEN and one_host,
        per_host=most_per_host(topology),
    )


class Job:
    def __init__(
        self,
        endpoint: _engine.Endpoint,
        settings: Settings,
        knowledge: Knowledge,
        rank: int,
        cards: list[hosts.Card],
    ) -> None:
        self.settings = settings
        self.multicast: Service | None = None
        self._endpoint = endpoint
        self._schedules = knowledge.schedules
        self._rank = rank
        self._cards = cards
        self._topology = knowledge.topology or self.assumed_topology(range(len(cards)))
        self._open: list[_engine.Context] = []
        self._closed_with_requests: list[_engine.Context] = []
        self._is_exiting = False
        atexit.register(self._close_at_exit)

    def open(self, identity: int, members: Sequence[int]) -> tuple[_engine.Context, Dispatcher]:
        """A context for a group of these ranks of the job. All give it the same identity."""
        rank = members.index(self._rank)
        cards = [self._cards[member] for member in members]
        topology = self._topology.restricted(members)
        context = _engine.Context(self._endpoint, identity, rank, members, self.settings.timeout)
        self._open.append(context)
        shape = shape_of(cards, self.settings, topology)
        if self.multicast:
            shape = shape._replace(multicast=self.multicast.start(context, identity, cards, rank))
        place = Place(rank, shape, self.settings.slice_bytes)
        return context, Dispatcher(context, place, topology, self._schedules)

    def stats(self, context: _engine.Context, members: Sequence[int]) -> dict[str, Any]:
        counters, deaf_rank = _engine.multicast_counters(context)
        if self.multicast is None:
            reason = "PLAIT_MULTICAST is off"
        elif deaf_rank is not None:
            reason = f"rank {deaf_rank} lost most of the datagrams"
        else:
            reason = self.multicast.obstacle([self._cards[member] for member in members])
        multicast = {"active": not reason, "reason": reason, **counters}
        return context.stats(self.settings.network) | {"multicast": multicast}

    def assumed_topology(self, members: Sequence[int]) -> Topology:
        cards = [self._cards[member] for member in members]
        return hosts.assumed_topology(cards, self.settings, _engine.IS_INTEL)

    def is_open(self, context: _engine.Context) -> bool:
        return context in self._open

    def close(self, context: _engine.Context, *, finish: bool, failed: bool = False) -> None:
        """With `finish`, wait for the group's calls in flight. The last group ends the job.

        Peers take the end of a rank that has `failed` for a death.
        """
        try:
            self._open.remove(context)
        except ValueError:
            return
        try:
            context.close(finish)
        finally:
            closed = self._closed_with_requests + ([] if failed else [context])
            self._closed_with_requests = [each for each in closed if each.has_unreported]
            if not self._open and not self._endpoint.inherited_by_fork:
                self._leave(failed)

    def _leave(self, failed: bool) -> None:
        if not self._closed_with_requests:
            atexit.unregister(self._close_at_exit)
        linger = min(self.settings.timeout, _LINGER_SECONDS)
        try:
            self._endpoint.leave(linger, is_normal=not failed)
        finally:
            if self._is_exiting and not failed:
                self._endpoint.close_at_exit()
            else:
                self._endpoint.close()
        if self.settings.trace:
            from plait import trace

            trace.write(self._endpoint, self.settings.trace, self._rank)

    def _close_at_exit(self) -> None:
        self._is_exiting = True
        failed = hasattr(sys, "last_value")
        while self._open:
            self.close(self._open[-1], finish=not failed, failed=failed)
        if failed or self._endpoint.inherited_by_fork:
            return
        for context in self._closed_with_requests:
            try:
                context.raise_unreported(held_too=True)
            except Error as error:
                sys.excepthook(type(error), error.with_traceback(None), None)
                _engine.fail_at_exit()
