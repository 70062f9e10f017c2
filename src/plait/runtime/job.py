"""This process's part in one job: the engine's endpoint, and the groups that are open on it."""

from __future__ import annotations

import _thread
import atexit
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from plait import _engine
from plait.calls.dispatch import Dispatcher
from plait.calls.programs import RankConfig
from plait.cost.tuning import Cpu
from plait.errors import Error
from plait.runtime import hosts, keys, network
from plait.runtime.door import Tenant
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import (
    TuningFiles,
    agreed_cpu,
    assumed_topology,
    platform_of,
    with_cards_of,
)
from plait.topology import Topology
from plait.utils import logs

if TYPE_CHECKING:
    from plait.runtime.multicast.service import Service

# How long the last group's `close` waits for a peer to take what was sent to it.
_LINGER_SECONDS = 30.0


class Job:
    grow: Callable[..., Any]
    """What `Group.grow` runs. It is a rendezvous, so `plait.launch` supplies it."""

    def __init__(
        self,
        endpoint: _engine.Endpoint,
        settings: Settings,
        files: TuningFiles,
        rank: int,
        peers: list[hosts.PeerInfo],
        cpu: Cpu,
        key: bytes,
        tenant: Tenant,
    ) -> None:
        self.settings = settings
        self.files = files
        self.peers = peers
        self.multicast: Service | None = None
        self.door = tenant.door
        self._tenant = tenant
        self._key = key
        self._endpoint = endpoint
        self._rank = rank
        self._cpu = cpu
        self._topology = files.topology or self.assumed_topology(range(len(peers)))
        logs.info("rank %d chooses algorithms for %r", rank, self._topology)
        # A group may close on any thread, in a finalizer or after a fork, so no lock is waited for.
        # Each of these changes in single steps instead.
        self._open: list[_engine.Communicator] = []
        self._open_or_closing: set[_engine.Communicator] = set()
        self._closed_with_requests: dict[_engine.Communicator, None] = {}
        self._has_left = _thread.allocate_lock()
        self._is_exiting = False
        atexit.register(self._close_at_exit)

    def open(
        self, identity: int, members: Sequence[int]
    ) -> tuple[_engine.Communicator, Dispatcher]:
        """A communicator for a group of these ranks of the job. All give it the same identity."""
        rank = members.index(self._rank)
        peers = [self.peers[member] for member in members]
        topology = self._topology.restricted(members)
        if self.files.topology is None and len(members) < len(self.peers):
            topology = with_cards_of(peers, topology)
        communicator = _engine.Communicator(
            self._endpoint, identity, rank, members, self.settings.timeout
        )
        self._open_or_closing.add(communicator)
        self._open.append(communicator)
        # Only the probed terms count, and the group that does the probing has none yet.
        multicast = (
            self.multicast.start(communicator, identity, peers, rank) if self.multicast else None
        )
        platform = platform_of(self.settings, topology, peers)._replace(multicast=multicast)
        config = RankConfig(rank, platform, self.settings.slice_bytes, agreed_cpu(self._cpu, peers))
        settings, schedules = self.settings, self.files.schedules

        def has_neighbours() -> bool:
            hosts = assumed_topology(peers, settings).hosts
            return hosts.count(hosts[rank]) > 1

        return communicator, Dispatcher(communicator, config, topology, schedules, has_neighbours)

    def stats(self, communicator: _engine.Communicator, members: Sequence[int]) -> dict[str, Any]:
        calls, counters, lossy_rank = communicator.stats(self.settings.network)
        if self.multicast is None:
            reason = "PLAIT_MULTICAST is off"
        elif lossy_rank is not None:
            reason = f"rank {lossy_rank} lost most of the datagrams"
        else:
            reason = self.multicast.obstacle([self.peers[member] for member in members])
        multicast = {"active": not reason, "reason": reason, **counters}
        received, zero_copy_bytes, registrations = self._endpoint.network_counts()
        nics = self.peers[self._rank].nics
        counts = {
            "provider": nics[0].provider,
            "received": {nic.name: count for nic, count in zip(nics, received, strict=False)},
            "zero_copy_bytes": zero_copy_bytes,
            "registrations": registrations,
        }
        return calls | {"multicast": multicast, "network": counts}

    def describe_network(self, members: Sequence[int]) -> str:
        """As `network.describe`, for the first of these ranks. Empty if they need no network."""
        peers = [self.peers[member] for member in members]
        is_unused = self.settings.shares_memory and hosts.on_one_host(peers)
        return "" if is_unused else network.describe(peers[0].nics)

    def assumed_topology(self, members: Sequence[int]) -> Topology:
        peers = [self.peers[member] for member in members]
        return assumed_topology(peers, self.settings)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that joined."""
        return self._endpoint.inherited_by_fork

    def derive_key(self, label: bytes) -> bytes:
        """All ranks get the same key, and nobody else can."""
        return keys.derive(self._key, b"derived " + label)

    def is_open(self, communicator: _engine.Communicator) -> bool:
        return communicator in self._open

    def close(
        self, communicator: _engine.Communicator, *, finish: bool, failed: bool = False
    ) -> None:
        """With `finish`, wait for the group's calls in flight. The last group ends the job.

        With `failed`, peers report this rank as dead, not as having left.
        """
        try:
            self._open.remove(communicator)
        except ValueError:
            return
        try:
            communicator.close(finish)
        finally:
            if not failed:
                self._closed_with_requests[communicator] = None
            for closed in self._closed_with_requests.copy():
                if not closed.has_requests:
                    self._closed_with_requests.pop(closed, None)
            self._open_or_closing.remove(communicator)
            if not self._open_or_closing:
                self._leave(failed)

    def _leave(self, failed: bool) -> None:
        if self.is_inherited or not self._has_left.acquire(blocking=False):
            return
        if not self._closed_with_requests:
            atexit.unregister(self._close_at_exit)
        linger = min(self.settings.timeout, _LINGER_SECONDS)
        try:
            self._endpoint.leave(linger, is_normal=not failed)
        finally:
            self._tenant.leave()
            if self._is_exiting and not failed:
                self._endpoint.close_at_exit()
            else:
                self._endpoint.close()
        if self.settings.trace:
            from plait.runtime import trace

            trace.write(self._endpoint, self.settings.trace, self._rank)

    def _close_at_exit(self) -> None:
        self._is_exiting = True
        failed = hasattr(sys, "last_value")
        for communicator in reversed(self._open.copy()):
            self.close(communicator, finish=not failed, failed=failed)
        self._leave(failed)  # a daemon thread may still be closing a group
        if failed or self.is_inherited:
            return
        for communicator in self._closed_with_requests.copy():
            try:
                communicator.raise_unreported(at_exit=True)
            except Error as error:
                sys.excepthook(type(error), error.with_traceback(None), None)
                _engine.fail_at_exit()
