"""plait's own rendezvous: rank 0 listens on the master's port until all ranks have come.

    rank 0: greeting and challenge    rank r: hello    rank 0: admitted or refused ... verdict

Rank 0 closes its listener before it sends the verdict, so the next `init` cannot meet this one.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import selectors
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import Error, PeerError, Timeout, UsageError
from plait.interfaces import family, is_loopback
from plait.launch import addresses, wire
from plait.launch.roster import (
    MAX_HELLO_BYTES,
    VERDICT_GRACE,
    Applicant,
    Hello,
    Roster,
    Table,
    read_verdict,
    refusal,
)

_GREETING = b"plait rendezvous 1\n"
_ADMITTED, _REFUSED = b"admitted", b"refused"
_MAX_VERDICT_BYTES = 1 << 28
_MAX_STRANGERS = 256
_ANSWER_SECONDS = 5.0  # to connect, or to be greeted, before trying afresh
_LONGEST_WAIT = 3600.0  # a timeout may be infinite, which the system calls do not take


class Venue(NamedTuple):
    host: str
    ports: Sequence[int]
    """Rank 0 takes the first that is free, and the others try them all."""
    one_machine: bool = False
    job: str = ""
    """It tells this job's rank 0 from another's that has taken one of the ports."""


def meet(applicant: Applicant, venue: Venue) -> Table:
    host, ports, one_machine, job = venue
    masters = addresses.resolve(host, applicant.deadline, one_machine=one_machine)
    if applicant.rank != 0:
        return attend(applicant, masters, ports, job)
    # Many systems resolve their own name to loopback, and other hosts resolve it otherwise.
    ambiguous = not (one_machine or host == "localhost" or addresses.is_numeric(host))
    for port in ports:
        try:
            listener, master = _listen(masters, port, distrust_loopback=ambiguous)
        except OSError as error:
            obstacle = error.strerror
            # If another rank 0 holds the port, let it tell everybody that there are two.
            if error.errno == errno.EADDRINUSE:
                with contextlib.suppress(OSError, EOFError, wire.Malformed):
                    return _visit(applicant, masters[0], port, job, answer_seconds=1.0)
        else:
            with listener:
                return preside(applicant, listener, master, job)
    raise UsageError(
        f"init: rank 0 cannot listen on {host} port {', '.join(map(str, ports))}: {obstacle}; "
        "choose another MASTER_PORT, or pass the store that holds this one as store="
    )


def preside(applicant: Applicant, listener: socket.socket, master: str, job: str = "") -> Table:
    return _Reception(listener, Roster(applicant, master), job).run()


def listen_anywhere(*, one_machine: bool) -> socket.socket:
    """On a port of the system's choosing."""
    return _server(addresses.LOOPBACK if one_machine else _every_address(), 0)


def _every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _listen(masters: list[str], port: int, *, distrust_loopback: bool) -> tuple[socket.socket, str]:
    for master in masters:
        if not (distrust_loopback and is_loopback(master)):
            try:
                return _server(master, port), master
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    # The others' address for this host is unknown, or is translated on the way.
    return _server(_every_address(), port), masters[0]


def _server(address: str, port: int) -> socket.socket:
    return socket.create_server(
        (address, port),
        family=family(address),
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=address == "::",
    )


class _Reception:
    """Rank 0's side. It blocks on no one connection, so a stranger holds up nobody."""

    def __init__(self, listener: socket.socket, roster: Roster, job: str) -> None:
        self._greeting = _GREETING + job.encode() + roster.seal.challenge
        self._listener = listener
        self._roster = roster
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[socket.socket, bytes] = {}  # oldest first, with what each has sent
        self._members: dict[socket.socket, Hello] = {}

    def run(self) -> Table:
        try:
            self._gather()
            self._listener.close()
            verdict = self._roster.verdict()
            frame = wire.pack(verdict)
            for member in self._members:
                # The engine reports a rank that has died by now.
                with contextlib.suppress(OSError):
                    member.settimeout(_ANSWER_SECONDS)
                    member.sendall(frame)
            return self._roster.own_table(verdict)
        finally:
            self._selector.close()
            for connection in (*self._strangers, *self._members):
                connection.close()

    def _gather(self) -> None:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
        while seconds := self._roster.seconds_left():
            for key, _ in self._selector.select(min(seconds, _LONGEST_WAIT)):
                if key.data is self._listener:
                    self._accept()
                elif key.data in self._strangers:
                    self._hear(key.data)
                elif key.data in self._members:  # a member says nothing more, so it has gone
                    self._roster.depart(self._members[key.data])
                    self._drop(key.data)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._strangers:
                    raise Error("init: rank 0 is out of descriptors; raise `ulimit -n`") from None
                self._drop(next(iter(self._strangers)))
            return
        if len(self._strangers) >= _MAX_STRANGERS:
            self._drop(next(iter(self._strangers)))  # if that was a slow rank, it comes again
        self._strangers[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ, connection)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(wire.pack(self._greeting))
        except OSError:
            self._drop(connection)

    def _hear(self, connection: socket.socket) -> None:
        try:
            if (message := self._read_frame(connection)) is not None:
                self._members[connection] = self._roster.admit(message)
                del self._strangers[connection]
                with contextlib.suppress(OSError):  # the selector reports its departure
                    connection.sendall(wire.pack(_ADMITTED))
        except BlockingIOError:
            pass
        except wire.WrongSecret:
            with contextlib.suppress(OSError):
                connection.sendall(wire.pack(_REFUSED))
            self._drop(connection)
        except (OSError, EOFError, wire.Malformed):
            self._drop(connection)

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


def attend(applicant: Applicant, masters: list[str], ports: Sequence[int], job: str = "") -> Table:
    started = time.monotonic()
    while True:
        tried = []
        for port, master in itertools.product(ports, masters):
            try:
                return _visit(applicant, master, port, job, answer_seconds=_ANSWER_SECONDS)
            except Error:  # a Timeout is also an OSError
                raise
            except OSError as error:
                obstacle = error.strerror or "no answer"
            except (EOFError, wire.Malformed):
                obstacle = "what listens there is not plait's rendezvous for this job"
            tried.append(f"{master} port {port} ({obstacle})")
        waited = time.monotonic() - started
        if time.monotonic() >= applicant.deadline:
            raise Timeout(
                f"init: rank 0 did not join within {waited:.1f} s: rank {applicant.rank} "
                f"could not reach it at {', '.join(tried)}",
                [0],
            )
        time.sleep(min(max(0.001, waited / 500), 0.25))


def _visit(
    applicant: Applicant, master: str, port: int, job: str, *, answer_seconds: float
) -> Table:
    """Try once. Whatever is raised but a plait error came before admission: try again."""
    where = f"{master} port {port}"
    seconds = min(answer_seconds, max(applicant.deadline - time.monotonic(), 0.1))
    with socket.socket(family(master)) as connection:
        # Should the kernel pick the master's port as our own, rank 0 can still bind it.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.settimeout(seconds)
        connection.connect((master, port))
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        hello = applicant.hello(master)
        opening = _GREETING + job.encode()
        limit = len(opening) + wire.NONCE_BYTES
        greeting = _receive(connection, limit, time.monotonic() + seconds)
        if len(greeting) != limit or not greeting.startswith(opening):
            raise wire.Malformed("not a greeting")
        seal = wire.Seal(applicant.secret, greeting[len(opening) :])
        hello = hello._replace(patience=max(0.0, applicant.deadline - time.monotonic()))
        connection.sendall(wire.pack(seal.close("hello", hello.encode())))
        deadline = applicant.deadline + VERDICT_GRACE
        if _receive(connection, len(_ADMITTED), deadline) != _ADMITTED:
            raise refusal(applicant.rank, where)
        try:
            verdict = _receive(connection, _MAX_VERDICT_BYTES, deadline)
        except TimeoutError:
            raise Timeout(f"init: rank 0 ({where}) stopped answering", [0]) from None
        except (OSError, EOFError, wire.Malformed):
            message = f"init: rank 0 ({where}) exited or gave up before the group had formed"
            raise PeerError(message, [0]) from None
    return read_verdict(verdict, seal, hello)


def _receive(connection: socket.socket, limit: int, deadline: float) -> bytes:
    (length,) = wire.LENGTH.unpack(_read(connection, wire.LENGTH.size, deadline))
    if length > limit:
        raise wire.Malformed("a frame is too long")
    return _read(connection, length, deadline)


def _read(connection: socket.socket, count: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < count:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(min(seconds, _LONGEST_WAIT))
        with contextlib.suppress(TimeoutError):
            if not (more := connection.recv(min(count - len(data), 1 << 16))):
                raise EOFError
            data += more
    return bytes(data)
