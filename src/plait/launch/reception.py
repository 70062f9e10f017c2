"""Rank 0's side of the rendezvous. It blocks on no connection, so a stranger holds up nobody."""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import socket
import time

from plait.errors import UsageError
from plait.launch import wire
from plait.launch.reminder import TICK
from plait.launch.roster import MAX_HELLO_BYTES, Applicant, Hello, Refused, Roster, Table
from plait.launch.visitor import refuse_if_exhausted
from plait.runtime import keys
from plait.runtime.channel import Channel, WrongKey, is_same_user

_MAX_STRANGERS = 256


class Reception:
    def __init__(
        self, applicant: Applicant, listeners: list[socket.socket], master: str, job: str = ""
    ) -> None:
        self._roster = Roster(applicant, master)
        self._name = os.urandom(wire.NAME_BYTES)
        self._greeting = wire.GREETING + job.encode() + self._name
        self._listeners = listeners
        self._where = "at {} port {}".format(*listeners[0].getsockname())
        self._secret = applicant.secret
        self._file_secret = ""  # once another host has called
        self._file_fault = ""
        self._strangers: dict[Channel, bool] = {}  # oldest first, with whether each speaks plait
        self._members: dict[Channel, Hello] = {}

    def run(self) -> Table:
        try:
            with (
                selectors.DefaultSelector() as self._selector,
                socket.socket(socket.AF_UNIX) as own,
            ):
                own.bind(wire.local_name(self._name))
                own.listen(socket.SOMAXCONN)
                self._gather([*self._listeners, own])
                for listener in self._listeners:
                    listener.close()
                verdict = self._roster.verdict()
                for member in self._members:
                    # The engine reports a rank that has died by now.
                    with contextlib.suppress(OSError, EOFError):
                        member.send(wire.VERDICT + verdict, time.monotonic() + wire.ANSWER_SECONDS)
        except OSError as error:
            refuse_if_exhausted(error, 0)
            raise
        finally:
            for channel in (*self._strangers, *self._members):
                channel.close()
        return self._roster.own_table(verdict)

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
        channel = Channel(connection)
        self._strangers[channel] = False
        self._selector.register(channel, selectors.EVENT_READ, channel)
        if not channel.is_local:
            _tell(channel, self._greeting)

    def _hear(self, channel: Channel) -> None:
        try:
            self._members[channel] = self._roster.admit(self._read_hello(channel))
            del self._strangers[channel]
            _tell(channel, wire.ADMITTED)
        except TimeoutError:
            pass
        except Refused as word:
            _tell(channel, str(word).encode())
            self._drop(channel)
        except (OSError, EOFError, wire.Malformed):
            self._drop(channel)

    def _read_hello(self, channel: Channel) -> bytes:
        if channel.is_local:
            message = channel.receive(0, MAX_HELLO_BYTES)
            if not is_same_user(channel.socket):
                raise self._roster.refuse("user")
            if not message.startswith(wire.key_of(self._secret)):
                raise self._roster.refuse("secret")
            return message[keys.KEY_BYTES :]
        # Only now, since the ranks of this host hang up after the greeting, and need no OpenSSL.
        if not channel.is_secured and channel.socket.recv(1, socket.MSG_PEEK):
            channel.secure(wire.server(lambda: self._secret_for(channel)))
        try:
            return channel.receive(0, MAX_HELLO_BYTES)
        except WrongKey:
            if self._strangers[channel]:
                self._roster.refuse("secret" if self._secret else "key", self._file_fault)
            raise

    def _secret_for(self, channel: Channel) -> str:
        """The job's, or else the key file's. Junk does not get this far, and so makes no file."""
        self._strangers[channel] = True
        if not (self._secret or self._file_secret):
            from plait.runtime import keyfile

            try:
                self._file_secret, self._file_fault = keyfile.secret(), ""
            except UsageError as error:  # the caller may be a stranger, who must not end the job
                self._file_fault = str(error).replace("init: a", "A", 1)
        return self._secret or self._file_secret or keys.fresh().hex()

    def _drop(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        self._strangers.pop(channel, None)
        self._members.pop(channel, None)
        channel.close()


def _tell(channel: Channel, message: bytes) -> None:
    with contextlib.suppress(OSError):  # the selector reports a departure
        channel.post(message)
