"""The rendezvous over a key-value store, such as torch's.

Rank 0 opens a numbered round, and the others post hellos in the newest round, following it when
it changes. So keys left by an earlier `init`, even by one that was killed, mislead nobody. A hello
is filed under a ticket and not under a rank, so that two claims to one rank are both seen.

Anybody may be listening, so each rank holds a TLS session with rank 0, whose records pass through
the store under its ticket:

    rank r: handshake    rank 0: handshake    rank r: hello    rank 0: admitted or refused

The verdict is stored once for all, sealed with a key that each admission brings.

Waiting is by polling: a store's own `wait` is deaf to Ctrl-C.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any, Protocol

from plait import _engine
from plait.errors import Error, Timeout, UsageError
from plait.launch import wire
from plait.launch.reminder import Reminder
from plait.launch.roster import (
    VERDICT_GRACE,
    Applicant,
    Refused,
    Roster,
    Table,
    corruption,
    read_news,
    read_verdict,
    refusal,
)
from plait.runtime.keys import fresh as fresh_key
from plait.utils.extras import how_to_install

_WHERE = "through the store"
_READERS_SECONDS = 30.0  # a rank that has not read the table by then is the engine's to report


class Store(Protocol):
    """The part of `torch.distributed.Store` that plait uses."""

    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...


def require_store(store: object) -> None:
    for method in ("set", "get", "add", "check"):
        if not callable(getattr(store, method, None)):
            raise UsageError(f"store={store!r} is not a store: it has no method {method!r}")


def host_of(store: object) -> str | None:
    while (inner := getattr(store, "underlying_store", None)) is not None:
        store = inner
    host = getattr(store, "host", None)
    return host if isinstance(host, str) else None


def agent_store(host: str, port: int, timeout: float) -> Store:
    """Connect to the store of torchrun's agent."""
    import datetime

    try:
        from torch.distributed import TCPStore
    except ImportError:
        raise UsageError(
            "torchrun's agent holds MASTER_PORT, and reaching its store needs torch: "
            + how_to_install("torch", "torch")
        ) from None
    # The agent listens before it starts any rank, and Ctrl-C cannot end this wait: keep it short.
    patience = datetime.timedelta(seconds=min(timeout, 60))
    try:
        return TCPStore(host, port, is_master=False, timeout=patience, wait_for_workers=False)
    except RuntimeError as error:
        message = f"init: cannot reach torchrun's store at {host} port {port}: {error}"
        raise Error(message) from error


def process_group_store(rank: int, size: int) -> Store | None:
    """Return the store of torch's default group, which may hold the port, if it is this job's."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    if (dist.get_rank(), dist.get_world_size()) != (rank, size):
        return None
    store: Store = dist.distributed_c10d._get_default_store()
    return store


class _Keys:
    """The keys under one prefix. Whatever the store raises becomes a plait error."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def within(self, name: object) -> _Keys:
        return _Keys(self._store, f"{self._prefix}{name}/")

    @contextlib.contextmanager
    def _using(self, name: str) -> Iterator[str]:
        try:
            yield self._prefix + name
        except Exception as error:
            message = f"init: the store failed; its host, often rank 0, may have exited: {error}"
            raise Error(message) from error

    def set(self, name: str, value: bytes) -> None:
        with self._using(name) as key:
            self._store.set(key, value)

    def add(self, name: str, amount: int) -> int:
        with self._using(name) as key:
            return self._store.add(key, amount)

    def peek(self, name: str) -> bytes | None:
        with self._using(name) as key:
            return bytes(self._store.get(key)) if self._store.check([key]) else None


def _pause(since: float) -> None:
    time.sleep(min(max(0.001, (time.monotonic() - since) / 10), 0.25))


def meet(applicant: Applicant, store: Store, master: str) -> Table:
    keys = _Keys(store, "plait/")
    if applicant.rank == 0 and (table := _preside(applicant, keys, master)):
        return table
    return _attend(applicant, keys, master)


class _Round:
    """Rank 0's sessions with those who have taken a ticket."""

    def __init__(self, keys: _Keys, roster: Roster, secret: str) -> None:
        self.admitted: dict[str, _engine.TlsSession] = {}  # by the name of the answer that is due
        self._keys = keys
        self._roster = roster
        self._secret = secret
        self._issued = 0
        self._unread: dict[tuple[int, int], _engine.TlsSession] = {}  # by ticket and turn

    def serve(self) -> bool:
        """Return whether anybody has written."""
        known, self._issued = self._issued, self._keys.add("tickets", 0)
        for ticket in range(known + 1, self._issued + 1):
            self._unread[ticket, 0] = wire.server(lambda: self._secret)
        has_read = False
        for ticket, turn in list(self._unread):
            if (records := self._keys.peek(f"call/{ticket}/{turn}")) is not None:
                has_read = True
                self._hear(ticket, turn, records)
        return has_read

    def admit_all(self, seal: bytes) -> None:
        for answer, session in self.admitted.items():
            self._keys.set(answer, session.encrypt(wire.ADMITTED + seal))

    def _hear(self, ticket: int, turn: int, records: bytes) -> None:
        session, answer, word = self._unread.pop((ticket, turn)), f"answer/{ticket}/{turn}", ""
        hello = session.decrypt(records)
        if session.is_established:
            try:
                self._roster.admit(hello)
            except wire.Malformed as fault:
                word = str(fault) if isinstance(fault, Refused) else "refused"
            else:
                self.admitted[answer] = session
                return
        elif session.has_failed:
            self._roster.refuse("secret")
        else:
            self._unread[ticket, turn + 1] = session
        self._keys.set(answer, session.encrypt(word.encode()))  # if it has failed, an alert


def _preside(applicant: Applicant, keys: _Keys, master: str) -> Table | None:
    """Hold a round. Return None if another rank 0 opens a later one, to which all then move."""
    roster, started = Roster(applicant, master), time.monotonic()
    number = keys.add("round", 1)
    round_keys = keys.within(number)
    visitors = _Round(round_keys, roster, applicant.secret)
    wire.server(str)  # OpenSSL takes some milliseconds to start, best spent while the others do
    while True:
        if visitors.serve():
            started = time.monotonic()
        if keys.add("round", 0) != number:
            return None
        if not roster.seconds_left():
            break
        if news := roster.news(_WHERE):
            round_keys.set("news", news)
        _pause(started)
    verdict, seal, admitted = roster.verdict(), fresh_key(), visitors.admitted
    round_keys.set("verdict", _engine.seal_once(seal, verdict))
    visitors.admit_all(seal)
    patience = VERDICT_GRACE
    try:
        table = roster.own_table(verdict)
        patience = min(_READERS_SECONDS, applicant.deadline - time.monotonic() + VERDICT_GRACE)
        return table
    finally:
        # The store may live in this process, which may exit as soon as init ends.
        started = time.monotonic()
        while round_keys.add("readers", 0) < len(admitted):
            if time.monotonic() - started > patience:
                break
            _pause(started)


def _attend(applicant: Applicant, keys: _Keys, master: str) -> Table:
    started, visited = time.monotonic(), 0
    reminder = Reminder(applicant.rank, applicant.deadline)
    while True:
        number = keys.add("round", 0)
        if number != visited:
            visited = number
            if table := _visit(applicant, keys, number, master, reminder):
                return table
        elif time.monotonic() >= applicant.deadline:
            waited = time.monotonic() - started
            raise Timeout(f"init: rank 0 did not join within {waited:.1f} s", [0])
        else:
            reminder.waiting_for("rank 0 to join through the store")
            _pause(started)


def _visit(
    applicant: Applicant,
    keys: _Keys,
    number: int,
    master: str,
    reminder: Reminder,
) -> Table | None:
    """Take part in one round. Return None if it is over, or its rank 0 never answers."""
    round_keys = keys.within(number)
    if round_keys.peek("verdict") is not None:
        return None
    session, hello = wire.client(applicant.secret), applicant.hello(master)
    ticket = round_keys.add("tickets", 1)
    turns = itertools.count()

    def converse(message: bytes) -> bytes | None:
        name = f"{ticket}/{next(turns)}"
        round_keys.set(f"call/{name}", session.encrypt(message))
        started = time.monotonic()
        while (records := round_keys.peek(f"answer/{name}")) is None:
            is_late = time.monotonic() > applicant.deadline + VERDICT_GRACE
            if is_late or keys.add("round", 0) != number:
                return None
            if reminder.is_due():
                reminder.waiting_for(read_news(round_keys.peek("news")))
            _pause(started)
        return session.decrypt(records)

    while not session.is_established:  # it takes two turns if the hosts prefer different curves
        if converse(b"") is None:
            return None
        if session.has_failed:
            raise refusal(hello, _WHERE, "secret")
    hello = hello._replace(patience=max(0.0, applicant.deadline - time.monotonic()))
    if (reply := converse(hello.encode())) is None:
        return None
    if not reply:
        raise corruption(applicant.rank, _WHERE)
    if not reply.startswith(wire.ADMITTED):
        raise refusal(hello, _WHERE, reply.decode(errors="replace"))
    sealed = round_keys.peek("verdict") or b""
    with contextlib.suppress(Error):  # on seeing this, rank 0 may take the store away at once
        round_keys.add("readers", 1)
    if (verdict := _engine.unseal(reply.removeprefix(wire.ADMITTED), sealed)) is None:
        raise corruption(applicant.rank, _WHERE)
    return read_verdict(verdict, hello)
