"""Rank 0's side of the rendezvous. It blocks on no connection, so a stranger holds up nobody."""

from __future__ import annotations

import contextlib
import errno
import selectors
import socket

from plait.errors import UsageError
from plait.launch import wire
from plait.launch.reminder import TICK
from plait.launch.roster import MAX_HELLO_BYTES, Applicant, Hello, Refused, Roster, Table
from plait.launch.visitor import refuse_if_exhausted

_MAX_STRANGERS = 256


class Reception:
    def __init__(
        self, applicant: Applicant, listeners: list[socket.socket], master: str, job: str = ""
    ) -> None:
        self._roster = Roster(applicant, master)
        self._greeting = wire.GREETING + job.encode() + self._roster.seal.challenge
        self._listeners = listeners
        self._where = "at {} port {}".format(*listeners[0].getsockname())
        self._has_secret = bool(applicant.secret)
        self._key_seal: wire.Seal | None = None  # from the key file, once another host has called
        self._strangers: dict[socket.socket, bytes] = {}  # oldest first, with what each has sent
        self._members: dict[socket.socket, Hello] = {}

    def run(self) -> Table:
        try:
            with (
                selectors.DefaultSelector() as self._selector,
                socket.socket(socket.AF_UNIX) as own,
            ):
                own.bind(wire.local_name(self._roster.seal.challenge))
                own.listen(socket.SOMAXCONN)
                self._gather([*self._listeners, own])
                for listener in self._listeners:
                    listener.close()
                near, far = self._roster.verdicts(self._key_seal or self._roster.seal)
                frames = wire.pack(wire.VERDICT + near), wire.pack(wire.VERDICT + far)
                for member in self._members:
                    # The engine reports a rank that has died by now.
                    with contextlib.suppress(OSError):
                        member.settimeout(wire.ANSWER_SECONDS)
                        member.sendall(frames[member.family != socket.AF_UNIX])
        except OSError as error:
            refuse_if_exhausted(error, 0)
            raise
        finally:
            for connection in (*self._strangers, *self._members):
                connection.close()
        return self._roster.own_table(near)

    def _gather(self, listeners: list[socket.socket]) -> None:
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)
        while seconds := self._roster.seconds_left():
            if news := self._roster.news(self._where):
                for member in self._members:
                    _tell(member, wire.NEWS + news)
            for key, _ in self._selector.select(min(seconds, TICK / 2)):
                if key.data in listeners:
                    self._accept(key.data)
                elif key.data in self._strangers:
                    self._hear(key.data)
                elif key.data in self._members:  # a member says nothing more, so it has gone
                    self._roster.depart(self._members[key.data])
                    self._drop(key.data)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._strangers:
                    raise
                self._drop(next(iter(self._strangers)))
            return
        if len(self._strangers) >= _MAX_STRANGERS:
            self._drop(next(iter(self._strangers)))  # if that was a slow rank, it comes again
        self._strangers[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ, connection)
        try:
            connection.setblocking(False)
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(wire.pack(self._greeting))
        except OSError:
            self._drop(connection)

    def _hear(self, connection: socket.socket) -> None:
        try:
            if (message := self._read_frame(connection)) is not None:
                seal = self._seal_for(connection, message)
                self._members[connection] = self._roster.admit(message, seal)
                del self._strangers[connection]
                _tell(connection, wire.ADMITTED)
        except BlockingIOError:
            pass
        except Refused as word:
            _tell(connection, str(word).encode())
            self._drop(connection)
        except (OSError, EOFError, wire.Malformed):
            self._drop(connection)

    def _seal_for(self, connection: socket.socket, message: bytes) -> wire.Seal | None:
        """Return the key file's seal, if neither a secret nor the kernel vouches for the caller."""
        is_near = connection.family == socket.AF_UNIX
        if is_near and not wire.is_same_user(connection):
            raise self._roster.refuse("user")
        if is_near or self._has_secret:
            return None
        if self._key_seal is None:
            from plait.launch import keyfile

            tag, body = wire.parts(message)
            Hello.decode(body)  # junk is no reason to make a file
            if not tag:
                raise self._roster.refuse("key")
            try:
                self._key_seal = wire.Seal(keyfile.secret(), self._roster.seal.challenge)
            except UsageError as error:  # the caller may be a stranger, who must not end the job
                reason = str(error).replace("init: a", "A", 1)
                raise self._roster.refuse("key", reason) from None
        return self._key_seal

    def _read_frame(self, connection: socket.socket) -> bytes | None:
        if not (more := connection.recv(MAX_HELLO_BYTES)):
            raise EOFError
        data = self._strangers[connection] = self._strangers[connection] + more
        if len(data) < wire.LENGTH.size:
            return None
        (length,), body = wire.LENGTH.unpack_from(data), data[wire.LENGTH.size :]
        if length > MAX_HELLO_BYTES or len(body) > length:
            raise wire.Malformed("not the length of a hello")
        return body if len(body) == length else None

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._strangers.pop(connection, None)
        self._members.pop(connection, None)
        connection.close()


def _tell(connection: socket.socket, message: bytes) -> None:
    with contextlib.suppress(OSError):  # the selector reports a departure
        connection.sendall(wire.pack(message))
