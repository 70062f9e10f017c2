"""A group's multicast address, and a rank's sockets for it."""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import NamedTuple, Self

from plait.runtime import keys
from plait.utils import interfaces
from plait.utils.interfaces import PORTS

# Linux's numbers, which Python does not name.
_IP_MTU, _IPV6_MTU, _UDP_SEGMENT, _UDP_GRO = 14, 24, 103, 104

_JUMBO_MTU = 9000
_MAX_WRITE_BYTES, _MAX_SEGMENTS = 65_487, 64
_WANTED_BUFFER_BYTES = 2 << 20


class Station(NamedTuple):
    """Where a group's datagrams go, and the random number that they carry."""

    ip: str
    port: int
    number: int

    @classmethod
    def of(cls, key: bytes, identity: int, own_ip: str) -> Station:
        # All groups of a job have one port, so that the probe speaks for them.
        port = PORTS[int.from_bytes(keys.derive(key, b"multicast port")) % len(PORTS)]
        digest = keys.derive(key, b"multicast group %d" % identity)
        if interfaces.family(own_ip) == socket.AF_INET6:
            ip = socket.inet_ntop(socket.AF_INET6, b"\xff\x15" + bytes(10) + digest[:4])
        else:  # within 239.192/14, which RFC 2365 leaves to an organization
            ip = f"239.{192 + digest[0] % 4}.{digest[1]}.{digest[2]}"
        return cls(ip, port, int.from_bytes(digest[-8:]))


class Sockets:
    """A sender, and a receiver if this rank listens for its host. Raises `OSError`."""

    def __init__(self, station: Station, own_ip: str, *, listens: bool, echoes: bool) -> None:
        """With `echoes`, other sockets in this network namespace hear what is sent."""
        self._station = station
        self._ip = own_ip
        self._is_v6 = interfaces.family(own_ip) == socket.AF_INET6
        with contextlib.ExitStack() as self._open:
            self.sender = self._sender(echoes)
            self.receiver = self._receiver() if listens else None
            self._open = self._open.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    @property
    def datagram_bytes(self) -> int:
        """The most that fits a packet."""
        if self._is_v6:
            return min(self.sender.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU), _JUMBO_MTU) - 48
        return min(self.sender.getsockopt(socket.IPPROTO_IP, _IP_MTU), _JUMBO_MTU) - 28

    @property
    def buffer_bytes(self) -> int:
        """What the system granted, which is silently less than was asked for."""
        sizes = [self.sender.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)]
        if self.receiver:
            sizes.append(self.receiver.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF))
        return min(sizes)

    def batch(self, datagram_bytes: int) -> int:
        """Have the kernel cut writes and join reads, where it can. Return the datagrams a write."""
        if self.receiver:
            with contextlib.suppress(OSError):
                self.receiver.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
        try:
            self.sender.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, datagram_bytes)
        except OSError:
            return 1
        return min(_MAX_WRITE_BYTES // datagram_bytes, _MAX_SEGMENTS)

    def _socket(self, buffer: int) -> socket.socket:
        opened = socket.socket(interfaces.family(self._ip), socket.SOCK_DGRAM)
        self._open.enter_context(opened)
        opened.setsockopt(socket.SOL_SOCKET, buffer, _WANTED_BUFFER_BYTES)
        return opened

    def _sender(self, echoes: bool) -> socket.socket:
        sender = self._socket(socket.SO_SNDBUF)
        hops = 0 if interfaces.is_loopback(self._ip) else 1
        if self._is_v6:
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, self._interface())
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, hops)
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, echoes)
        else:
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(self._ip))
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, hops)
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, echoes)
        sender.bind((self._ip, 0))
        sender.connect((self._station.ip, self._station.port))
        return sender

    def _receiver(self) -> socket.socket:
        receiver = self._socket(socket.SO_RCVBUF)
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        receiver.bind((self._station.ip, self._station.port))
        group = socket.inet_pton(receiver.family, self._station.ip)
        if self._is_v6:
            request = group + struct.pack("I", self._interface())
            receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
        else:
            request = group + socket.inet_aton(self._ip)
            receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
        return receiver

    def _interface(self) -> int:
        return next((each.number for each in interfaces.addresses() if each.ip == self._ip), 0)
