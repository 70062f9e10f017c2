"""Whole messages on a socket, in the clear or under TLS. For the rendezvous, and for outsiders."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import time
import weakref
from typing import Self

from plait import _engine

LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_CHUNK_BYTES = 1 << 16
_LONGEST_POLL_SECONDS = 3600.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WrongKey(ConnectionError):
    """The TLS handshake has failed."""


class Corrupt(ConnectionError):
    """What arrived at one end is not what the other had sent."""


class TooLong(ConnectionError):
    pass


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Channel:
    """Deadlines are on the monotonic clock. After a `TimeoutError`, a later call goes on.

    `EOFError` says that the other end has gone, and any other `OSError` that the channel is broken.
    """

    def __init__(
        self, connection: socket.socket, session: _engine.TlsSession | None = None, ip: str = ""
    ) -> None:
        """`ip` stands for both ends of a Unix socket."""
        self.socket = connection
        self.is_local = connection.family == socket.AF_UNIX
        self.own_ip = self.peer_ip = ip
        connection.setblocking(False)
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):  # it has been reset, as the first read will say
                self.own_ip = connection.getsockname()[0].removeprefix("::ffff:")
                self.peer_ip = connection.getpeername()[0].removeprefix("::ffff:")
        self._session = session
        self._posted = bytearray()  # until the handshake is over
        self._unsent = bytearray()
        self._received = bytearray()
        _sockets.add(connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def is_secured(self) -> bool:
        return self._session is not None

    def secure(self, session: _engine.TlsSession) -> None:
        """All that follows the messages posted and received so far is under TLS."""
        self._write()
        self._session = session
        self._received = bytearray(session.decrypt(bytes(self._received)))

    def post(self, message: bytes) -> None:
        """Send what the socket takes at once. Later calls send the rest."""
        self._posted += LENGTH.pack(len(message)) + message
        self._write()

    def send(self, message: bytes, deadline: float) -> None:
        self.post(message)
        while self._posted or self._unsent:
            self._exchange(deadline)

    def receive(self, deadline: float, limit: int = 1 << 28) -> bytes:
        while True:
            if len(self._received) >= LENGTH.size:
                (length,) = LENGTH.unpack_from(self._received)
                if length > limit:
                    raise TooLong(f"a message has {length} bytes, and the limit is {limit}")
                if len(self._received) >= (end := LENGTH.size + length):
                    message = bytes(self._received[LENGTH.size : end])
                    del self._received[:end]
                    return message
            self._exchange(deadline)

    def is_closed(self) -> bool:
        """Whether the other end has gone. What it sent before can still be received."""
        return self.fileno() < 0 or bool(self._poll(select.POLLRDHUP, 0))

    def _poll(self, events: int, seconds: float) -> int:
        poller = select.poll()
        poller.register(self.socket, events)
        return sum(ready for _, ready in poller.poll(1000 * min(seconds, _LONGEST_POLL_SECONDS)))

    def _exchange(self, deadline: float) -> None:
        self._check()
        writing = select.POLLOUT if self._unsent else 0
        ready = self._poll(select.POLLIN | writing, max(0.0, deadline - time.monotonic()))
        if not ready and time.monotonic() >= deadline:
            raise TimeoutError
        if ready & ~select.POLLOUT:
            if not (data := self.socket.recv(_CHUNK_BYTES)):
                raise EOFError
            self._received += self._session.decrypt(data) if self._session else data
        try:
            self._write()
        finally:
            self._check()

    def _write(self) -> None:
        session = self._session
        plain = b""
        if session is None or session.is_established:
            plain, self._posted = bytes(self._posted), bytearray()
        self._unsent += session.encrypt(plain) if session else plain
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]

    def _check(self) -> None:
        if self._session and self._session.has_failed:
            if self._session.is_established:
                raise Corrupt("bytes were altered, replayed or reordered on the way")
            raise WrongKey("the other end does not hold the same key")


def _close_inherited() -> None:
    """Or a forked child would hide its parent's death."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
