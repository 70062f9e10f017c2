"""What a job has agreed about multicast, and the start of it in each group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait import _engine
from plait.cost.tuning import Multicast
from plait.runtime import keys
from plait.runtime.hosts import PeerInfo
from plait.runtime.multicast.sockets import Sockets, Station
from plait.runtime.settings import Settings
from plait.topology.topology import renumbered
from plait.utils import logs
from plait.utils.interfaces import is_loopback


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
        self._starts: Counter[int] = Counter()

    def hosts(self, peers: Sequence[PeerInfo]) -> tuple[int, ...]:
        """A number for each rank. Without shared memory, each rank listens for itself."""
        if not self._settings.shares_memory:
            return tuple(range(len(peers)))
        return renumbered(peer.host for peer in peers)

    def obstacle(self, peers: Sequence[PeerInfo]) -> str:
        return self.terms.obstacle if max(self.hosts(peers)) else "the group is on one host"

    def encrypts(self, peers: Sequence[PeerInfo]) -> bool:
        """Datagrams go out on the interface even if all who listen are on this host."""
        return self._settings.encrypt != "off" and not all(is_loopback(peer.ip) for peer in peers)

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
        # Each group counts its datagrams from the start, so it must have a key of its own.
        self._starts[identity] += 1
        label = b"multicast key %d %d" % (identity, self._starts[identity])
        is_private = self.encrypts(peers)
        key = keys.derive(self._key, label) if is_private else None

        def hand_over(batch: int, sender: int | None, receiver: int | None) -> None:
            _engine.start_multicast(
                communicator,
                group=self.station(identity, peers[rank]).number,
                key=key,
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
        overhead = _engine.DATAGRAM_HEADER_BYTES + is_private * _engine.DATAGRAM_TAG_BYTES
        return Multicast(hosts, self.terms.window, self.terms.datagram_bytes - overhead)
