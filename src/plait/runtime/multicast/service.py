"""What a job has agreed about multicast, and the start of it in each group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait import _engine
from plait.cost.tuning import Multicast
from plait.runtime.hosts import PeerInfo
from plait.runtime.multicast.sockets import Sockets, Station
from plait.runtime.settings import Settings
from plait.topology.topology import renumbered
from plait.utils import logs


class Terms(NamedTuple):
    obstacle: str
    """Why the job does not multicast, if it does not."""
    datagram_bytes: int = 0
    window: int = 0
    """The datagrams that the smallest receive buffer holds."""


class Service:
    def __init__(self, settings: Settings, key: bytes) -> None:
        self.terms = Terms("it has not been probed")
        self._settings = settings
        self._key = key

    def hosts(self, peers: Sequence[PeerInfo]) -> tuple[int, ...]:
        """A number for each rank. Without shared memory, each rank listens for itself."""
        if not self._settings.shares_memory:
            return tuple(range(len(peers)))
        return renumbered(peer.host for peer in peers)

    def obstacle(self, peers: Sequence[PeerInfo]) -> str:
        return self.terms.obstacle if max(self.hosts(peers)) else "the group is on one host"

    def station(self, identity: int, own: PeerInfo) -> Station:
        return Station.of(self._key, identity, own.ip)

    def open(self, identity: int, peers: Sequence[PeerInfo], rank: int) -> Sockets:
        hosts, own = self.hosts(peers), peers[rank]
        echoes = any(c.host == own.host and hosts[r] != hosts[rank] for r, c in enumerate(peers))
        listens = hosts.index(hosts[rank]) == rank
        return Sockets(self.station(identity, own), own.ip, listens=listens, echoes=echoes)

    def start(
        self,
        communicator: _engine.Communicator,
        identity: int,
        peers: Sequence[PeerInfo],
        rank: int,
    ) -> Multicast:
        hosts = self.hosts(peers)
        if self.obstacle(peers):
            return Multicast(hosts, window=0)

        def hand_over(batch: int, sender: int | None, receiver: int | None) -> None:
            _engine.start_multicast(
                communicator,
                group=self.station(identity, peers[rank]).number,
                datagram_bytes=self.terms.datagram_bytes,
                batch=batch,
                sender=sender,
                receiver=receiver,
                is_source=[host != hosts[rank] for host in hosts],
                required=self._settings.multicast == "require",
            )

        try:
            with self.open(identity, peers, rank) as sockets:
                receiver = sockets.receiver.fileno() if sockets.receiver else None
                hand_over(
                    sockets.batch(self.terms.datagram_bytes), sockets.sender.fileno(), receiver
                )
        except OSError as error:
            # The other ranks are not told. They see total packet loss, and fall back to TCP.
            logs.warn(f"rank {rank} cannot open a group's multicast sockets: {error}")
            hand_over(1, None, None)
        payload_bytes = self.terms.datagram_bytes - _engine.DATAGRAM_HEADER_BYTES
        return Multicast(hosts, self.terms.window, payload_bytes)
