"""The side of the rendezvous that calls on rank 0."""

from __future__ import annotations

import contextlib
import errno
import itertools
import socket
import time
from collections.abc import Sequence

from plait.errors import Error, PeerError, Timeout, UsageError
from plait.launch import addresses, wire
from plait.launch.reminder import TICK, Reminder
from plait.launch.roster import (
    VERDICT_GRACE,
    Applicant,
    Hello,
    Table,
    corruption,
    read_news,
    read_verdict,
    refusal,
)
from plait.runtime import keys
from plait.runtime.channel import Channel, Corrupt, TooLong, WrongKey, is_same_user
from plait.utils.interfaces import family

_MAX_WORD_BYTES = 16
_MAX_VERDICT_BYTES = 1 << 28
_LOOK_UP_SECONDS = 2.0


def refuse_if_exhausted(error: OSError, rank: int) -> None:
    """Such a rank must not go on to blame the one that it cannot reach."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise Error(f"init: rank {rank} is out of descriptors; raise `ulimit -n`") from None


class Visitor:
    def __init__(self, applicant: Applicant, job: str = "") -> None:
        self._applicant = applicant
        self._opening = wire.GREETING + job.encode()
        self._reminder = Reminder(applicant.rank, applicant.deadline)
        self._awaited = "rank 0"

    def attend(self, masters: list[str], ports: Sequence[int], name: str = "") -> Table:
        """Try until rank 0 answers. `name` gave `masters`, and may come to stand for others."""
        rank = self._applicant.rank
        started = looked_up = time.monotonic()
        while True:
            tried = []
            for port, master in itertools.product(ports, masters):
                self._awaited = f"rank 0 to answer at {master} port {port}"
                try:
                    return self.visit(master, port, answer_seconds=wire.ANSWER_SECONDS)
                except Error:  # a Timeout is also an OSError
                    raise
                except (EOFError, TooLong, wire.Malformed):
                    obstacle = "what listens there is not plait's rendezvous for this job"
                except OSError as error:
                    refuse_if_exhausted(error, rank)
                    obstacle = error.strerror or str(error) or "no answer"
                tried.append(f"{master} port {port} ({obstacle})")
                self._reminder.waiting_for(f"rank 0 to answer at {tried[-1]}")
            now = time.monotonic()
            if now >= self._applicant.deadline:
                raise Timeout(
                    f"init: rank 0 did not join within {now - started:.1f} s: rank {rank} "
                    f"could not reach it at {', '.join(tried)}",
                    [0],
                )
            if name and now - looked_up > _LOOK_UP_SECONDS:
                looked_up = now
                with contextlib.suppress(OSError):
                    masters = addresses.look_up(name)
            time.sleep(min(max(0.001, (now - started) / 500), TICK))

    def visit(self, master: str, port: int, *, answer_seconds: float) -> Table:
        """Try once. Whatever is raised but a plait error came before admission: try again."""
        where = f"{master} port {port}"
        seconds = min(answer_seconds, max(self._applicant.deadline - time.monotonic(), 0.1))
        with socket.socket(family(master)) as far, socket.socket(socket.AF_UNIX) as near:
            # Should the kernel pick the master's port as our own, rank 0 can still bind it.
            far.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            far.settimeout(seconds)
            far.connect((master, port))
            if far.getsockname() == far.getpeername():
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            hello = self._applicant.hello(master)
            channel = Channel(far)
            name = self._read_greeting(channel, time.monotonic() + seconds)
            try:
                near.settimeout(seconds)
                near.connect(wire.local_name(name))
            except ConnectionRefusedError:
                return self._apply_from_afar(channel, hello, where)
            far.close()
            if not is_same_user(near):
                with contextlib.suppress(OSError):  # so that rank 0, too, says what happened
                    near.sendall(wire.pack(b""))
                raise refusal(hello, where, "user")
            return self._apply(Channel(near), hello, where)

    def _read_greeting(self, channel: Channel, deadline: float) -> bytes:
        """Return the name of rank 0's Unix socket."""
        limit = len(self._opening) + wire.NAME_BYTES
        greeting = self._receive(channel, limit, deadline)
        if len(greeting) != limit or not greeting.startswith(self._opening):
            raise wire.Malformed("not a greeting")
        return greeting[len(self._opening) :]

    def _apply_from_afar(self, channel: Channel, hello: Hello, where: str) -> Table:
        if not (secret := self._applicant.secret):
            from plait.runtime import keyfile

            try:
                secret = keyfile.secret()
            except UsageError:
                with contextlib.suppress(OSError):  # so that rank 0, too, says what to set
                    channel.secure(wire.client(keys.fresh().hex()))
                    channel.post(b"")
                raise
        channel.secure(wire.client(secret))
        try:
            return self._apply(channel, hello, where)
        except WrongKey:
            raise refusal(hello, where, "secret" if self._applicant.secret else "key") from None

    def _apply(self, channel: Channel, hello: Hello, where: str) -> Table:
        hello = hello._replace(patience=max(0.0, self._applicant.deadline - time.monotonic()))
        shown = wire.key_of(self._applicant.secret) if channel.is_local else b""
        channel.post(shown + hello.encode())
        deadline = self._applicant.deadline + VERDICT_GRACE
        try:
            if (word := self._receive(channel, _MAX_WORD_BYTES, deadline)) != wire.ADMITTED:
                raise refusal(hello, where, word.decode(errors="replace"))
            return read_verdict(self._await_verdict(channel, deadline, where), hello)
        except Corrupt:
            raise corruption(hello.rank, where) from None

    def _await_verdict(self, channel: Channel, deadline: float, where: str) -> bytes:
        try:
            while (frame := self._receive(channel, _MAX_VERDICT_BYTES, deadline))[:1] == wire.NEWS:
                self._awaited = read_news(frame[1:])
        except Corrupt:
            raise
        except TimeoutError:
            raise Timeout(f"init: rank 0 ({where}) stopped answering", [0]) from None
        except (OSError, EOFError):
            message = f"init: rank 0 ({where}) exited or gave up before the group had formed"
            raise PeerError(message, [0]) from None
        return frame.removeprefix(wire.VERDICT)

    def _receive(self, channel: Channel, limit: int, deadline: float) -> bytes:
        while True:
            try:
                return channel.receive(min(deadline, time.monotonic() + TICK), limit)
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
                self._reminder.waiting_for(self._awaited)
