"""Who has come to a rendezvous, and rank 0's verdict on them, however the bytes travel.

Each rank sends rank 0 a hello, sealed against rank 0's challenge. Rank 0 answers all with one
sealed verdict, which repeats each hello's nonce: so both sides prove that they hold the secret now.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from plait.errors import Error, MismatchError, PeerError, Timeout
from plait.interfaces import is_loopback
from plait.launch import addresses, wire
from plait.launch.environment import MAX_SIZE

MAX_HELLO_BYTES = 1 << 14
VERDICT_GRACE = 2.0  # past its own deadline, a rank still waits to hear who was missing
# Once the job is known to fail, rank 0 waits this long so that those on their way hear why:
_LINGER, _LINGER_WHEN_FULL = 10.0, 1.0


class Hello(NamedTuple):
    rank: int
    size: int
    host: str
    pid: int
    terms: dict[str, str]  # what all ranks must agree on
    master: str  # the address at which this rank finds the store's host
    patience: float  # seconds until this rank's deadline
    nonce: bytes
    card: bytes

    def encode(self) -> bytes:
        terms = wire.pack(*(f"{name}={value}" for name, value in self.terms.items()))
        return wire.pack(*self[:4], terms, *self[5:])

    @classmethod
    def decode(cls, data: bytes) -> "Hello":
        try:
            rank, size, host, pid, terms, master, patience, nonce, card = wire.unpack(data)
            pairs = dict(term.decode().split("=", 1) for term in wire.unpack(terms))
            who = int(rank), int(size), host.decode(), int(pid)
            hello = cls(*who, pairs, master.decode(), float(patience), nonce, card)
        except ValueError:
            raise wire.Malformed("not a hello") from None
        in_range = 0 <= hello.rank < hello.size <= MAX_SIZE and hello.patience >= 0
        if not (in_range and len(nonce) == wire.NONCE_BYTES and addresses.is_numeric(hello.master)):
            raise wire.Malformed("a hello with impossible values")
        return hello


class Applicant(Protocol):
    """This process, as a rendezvous sees it."""

    rank: int
    secret: str
    deadline: float  # on the monotonic clock

    def hello(self, master: str) -> Hello: ...


class Table(NamedTuple):
    key: bytes
    cards: list[bytes]
    # Not empty if some ranks found the master on loopback while others found it at this address.
    outside_master: str


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    shown = ", ".join(map(str, ordered[:16]))
    more = f" and {len(ordered) - 16} more" if len(ordered) > 16 else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {shown}{more}"


def refusal(rank: int, where: str) -> MismatchError:
    return MismatchError(
        f"init: rank {rank} and rank 0 ({where}) do not hold the same secret: give all ranks the "
        "same PLAIT_SECRET, and check that no other job meets there"
    )


class Roster:
    """Rank 0's list of those who have come."""

    def __init__(self, applicant: Applicant, master: str) -> None:
        self.seal = wire.Seal(applicant.secret, wire.nonce())
        self._deadline = applicant.deadline
        self._started = time.monotonic()
        self._own = applicant.hello(master)
        self._hellos = [self._own]
        self._ranks = {0}
        self._size = self._own.size  # the largest that anybody gave
        self._departed: list[Hello] = []
        self._refused = 0
        self._doomed = False

    def admit(self, message: bytes) -> Hello:
        """Enter a sealed hello, or raise `Malformed` and carry on as if it had not come."""
        if len(message) > MAX_HELLO_BYTES:
            raise wire.Malformed("too long for a hello")
        try:
            hello = Hello.decode(self.seal.open("hello", message))
        except wire.WrongSecret:
            self._refused += 1
            raise
        self._doomed |= hello.rank in self._ranks or _terms(hello) != _terms(self._own)
        self._hellos.append(hello)
        self._ranks.add(hello.rank)
        self._size = max(self._size, hello.size)
        self._hasten(hello.patience)
        if self._doomed:
            self._hasten(_LINGER_WHEN_FULL if len(self._hellos) >= self._size else _LINGER)
        return hello

    def depart(self, hello: Hello) -> None:
        self._departed.append(hello)
        self._hasten(0)

    def _hasten(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def seconds_left(self) -> float:
        """How much longer to wait for ranks; 0 once it is time for the verdict."""
        if len(self._ranks) == self._size:
            return 0.0
        return max(0.0, self._deadline - time.monotonic())

    def verdict(self) -> bytes:
        nonces = wire.pack(*(hello.nonce for hello in self._hellos))
        if fault := self._duplicates() or self._disagreements() or self._absences():
            ranks = getattr(fault, "ranks", [])
            body = wire.pack(nonces, type(fault).__name__, f"init: {fault}", *ranks)
        else:
            cards = [hello.card for hello in sorted(self._hellos, key=lambda hello: hello.rank)]
            body = wire.pack(nonces, "Table", wire.nonce(), self._outside_master(), *cards)
        return self.seal.close("verdict", body)

    def own_table(self, verdict: bytes) -> Table:
        return read_verdict(verdict, self.seal, self._own)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._ranks]

    def _duplicates(self) -> Error | None:
        claims = Counter(hello.rank for hello in self._hellos)
        faults = [
            f"rank {rank} is claimed by {count} processes ("
            + ", ".join([_process(hello) for hello in self._hellos if hello.rank == rank][:8])
            + ")"
            for rank, count in sorted(item for item in claims.items() if item[1] > 1)[:8]
        ]
        if faults and (missing := self._missing()):
            faults.append(f"nobody came as {name_ranks(missing)}")
        return MismatchError("; ".join(faults)) if faults else None

    def _disagreements(self) -> Error | None:
        faults = []
        for name in _terms(self._own):
            holders: dict[str, list[int]] = {}
            for hello in self._hellos:
                holders.setdefault(_terms(hello).get(name, "nothing"), []).append(hello.rank)
            if len(holders) > 1:
                views = (f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
                faults.append(f"ranks disagree on {name}: {'; '.join(views)}")
        return MismatchError(". ".join(faults)) if faults else None

    def _absences(self) -> Error | None:
        if self._departed:
            gone = ", ".join(f"rank {hello.rank} ({_process(hello)})" for hello in self._departed)
            ranks = [hello.rank for hello in self._departed]
            return PeerError(f"{gone} exited or gave up before the group had formed", ranks)
        if not (missing := self._missing()):
            return None
        waited = time.monotonic() - self._started
        message = f"{name_ranks(missing)} of {self._size} did not join within {waited:.1f} s"
        if self._refused:
            message += f"; rank 0 turned away {self._refused} whose secret differs"
        return Timeout(message, missing)

    def _outside_master(self) -> str:
        outside = [h.master for h in self._hellos if not is_loopback(h.master)]
        return outside[0] if 0 < len(outside) < len(self._hellos) else ""


def _terms(hello: Hello) -> dict[str, str]:
    return {"the size": str(hello.size), **hello.terms}


def _process(hello: Hello) -> str:
    return f"pid {hello.pid} on {hello.host}"


def read_verdict(message: bytes, seal: wire.Seal, own: Hello) -> Table:
    """Return the table that rank 0 sent, or raise the error that it found."""
    try:
        nonces, kind, text, *rest = wire.unpack(seal.open("verdict", message))
        if own.nonce not in wire.unpack(nonces):
            raise wire.Malformed("it answers another rendezvous")
        if kind == b"Table":
            outside, *cards = rest
            if len(text) != wire.NONCE_BYTES or len(cards) != own.size:
                raise wire.Malformed("its table has the wrong size")
            if outside and not addresses.is_numeric(outside.decode()):
                raise wire.Malformed("its address is not numeric")
            return Table(seal.job_key(text), cards, outside.decode())
        reason, ranks = text.decode(), [int(rank) for rank in rest]
    except ValueError as error:
        raise Error(f"init: rank {own.rank} cannot trust rank 0's answer: {error}") from None
    if kind == b"MismatchError":
        raise MismatchError(reason)
    raise (Timeout if kind == b"Timeout" else PeerError)(reason, ranks)
