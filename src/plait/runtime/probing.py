"""Whether multicast reaches every host of a job: the ranks try it, and vote over TCP.

Probes hold no data and are in the clear: a forged one can only make the job try, and fall back.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

import numpy as np

from plait.errors import Error
from plait.runtime.group import Group
from plait.runtime.hosts import PeerInfo
from plait.runtime.job import Job
from plait.runtime.multicast.service import Service, Terms
from plait.runtime.multicast.sockets import Sockets
from plait.utils import logs

# Probes are repeated, as a switch needs a moment to act on an IGMP or MLD join.
_PROBE_TIMEOUTS = (0.01, 0.02, 0.04, 0.08, 0.16)
_COPIES = 2
_PROBE = struct.Struct("<8sQI")
_MARK = b"plait 1?"
_NOBODY = -1
_VOTERS = 2  # the identity of a group that serves for the vote alone
_HEADROOM_BYTES, _RECORD_BYTES = 400, 256  # what the kernel keeps with a packet, and about it


def first_group(job: Job, identity: int, key: bytes, peers: Sequence[PeerInfo]) -> Group:
    """Form the job's first group, with multicast if it works."""
    ranks, service = range(len(peers)), Service(job.settings, key)
    with Group(job, _VOTERS, ranks, ranks) as voters, contextlib.ExitStack() as held:
        if max(service.hosts(peers)):
            service.terms = _probe(voters, service, identity, peers, held)
            if obstacle := service.terms.obstacle:
                if job.settings.multicast == "require":
                    raise Error(f"init: multicast is required, but {obstacle}")
                logs.info("the job uses TCP instead of multicast: %s", obstacle)
        job.multicast = service
        return Group(job, identity, ranks, ranks)


def _probe(
    group: Group,
    service: Service,
    identity: int,
    peers: Sequence[PeerInfo],
    held: contextlib.ExitStack,
) -> Terms:
    """All ranks get the same terms. The sockets stay in `held`, so that no membership lapses."""
    try:
        sockets = held.enter_context(service.open(identity, peers, group.rank))
        offer = [0, sockets.datagram_bytes, sockets.buffer_bytes]
    except OSError as error:
        offer = [error.errno or errno.EINVAL, 0, 0]
    failures, datagram_sizes, buffers = group.allgather(np.array([offer])).T.tolist()
    for rank, failure in enumerate(failures):
        if failure:
            where = _describe(rank, peers)
            return Terms(f"{where} cannot open a multicast socket: {os.strerror(failure)}")

    datagram_bytes = min(datagram_sizes)
    hosts = service.hosts(peers)
    unheard = set(hosts) - {hosts[group.rank]} if sockets.receiver else set()
    station = service.station(identity, peers[group.rank])
    for timeout in _PROBE_TIMEOUTS:
        if sockets.receiver:
            _send_probes(
                sockets, _PROBE.pack(_MARK, station.number, hosts[group.rank]), datagram_bytes
            )
            _listen(sockets.receiver, station.number, unheard, time.monotonic() + timeout)
        votes = group.allgather(np.array([min(unheard, default=_NOBODY)]))
        if (votes == _NOBODY).all():
            return Terms("", datagram_bytes, _window(min(buffers), datagram_bytes))
    rank = int(np.argmax(votes != _NOBODY))
    source = _describe(hosts.index(votes[rank]), peers)
    return Terms(
        f"{_describe(rank, peers)} heard none of the datagrams that {source} sent to "
        f"{station.ip} port {station.port}"
    )


def _describe(rank: int, peers: Sequence[PeerInfo]) -> str:
    return f"rank {rank} (host {peers[rank].hostname}, {peers[rank].ip})"


def _send_probes(sockets: Sockets, message: bytes, datagram_bytes: int) -> None:
    for _ in range(_COPIES):
        with contextlib.suppress(OSError):  # the others then report that they heard nothing
            sockets.sender.send(message.ljust(datagram_bytes), socket.MSG_DONTWAIT)


def _listen(receiver: socket.socket, number: int, unheard: set[int], deadline: float) -> None:
    poller = select.poll()
    poller.register(receiver, select.POLLIN)
    while unheard and (left := deadline - time.monotonic()) > 0 and poller.poll(left * 1000):
        with contextlib.suppress(BlockingIOError, struct.error):
            mark, group, host = _PROBE.unpack(receiver.recv(_PROBE.size, socket.MSG_DONTWAIT))
            if (mark, group) == (_MARK, number):
                unheard.discard(host)


def _window(buffer_bytes: int, datagram_bytes: int) -> int:
    """The kernel rounds a datagram up to a power of two. A quarter is left for other traffic."""
    charge = (1 << (datagram_bytes + _HEADROOM_BYTES).bit_length()) + _RECORD_BYTES
    return max(1, buffer_bytes * 3 // 4 // charge)
