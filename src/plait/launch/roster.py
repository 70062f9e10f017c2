"""Who has come to a rendezvous, and rank 0's verdict on them, however the bytes travel.

Each rank sends rank 0 a hello. Rank 0 answers all with one verdict, which has the job's key. So
both must travel privately, between processes that have proved the secret to each other.
"""

import socket
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from plait.errors import Error, MismatchError, PeerError, Timeout
from plait.launch import addresses, wire
from plait.launch.launchers import MAX_SIZE
from plait.launch.reminder import Reminder
from plait.runtime import keys
from plait.utils import logs
from plait.utils.interfaces import family, is_loopback

MAX_HELLO_BYTES = 1 << 14
VERDICT_GRACE = 2.0  # past its own deadline, a rank still waits to hear who was missing
# Once the job is known to fail, rank 0 waits this long so that those on their way hear why:
_LINGER, _LINGER_WHEN_FULL = 10.0, 1.0
_RANKS_SHOWN = 16

# Why rank 0 turns a process away. Only the word travels, as the two do not trust each other.
_REFUSALS = {
    "secret": (
        "do not hold the same secret: give all ranks the same PLAIT_SECRET, and check that no "
        "other job meets there"
    ),
    "key": (
        "do not hold the same secret. Between hosts that is PLAIT_SECRET, or else the key file "
        "~/.plait-key: if the hosts share no home, give all ranks the same PLAIT_SECRET, or copy "
        "that file. Check too that no other job meets there"
    ),
    "job": (
        "belong to different jobs: give each job its own MASTER_PORT, or, to form one group of "
        "several jobs, give all ranks the same PLAIT_SECRET"
    ),
    "user": (
        "run on one host as different users: start a job's ranks as one user, and give each job "
        "its own MASTER_PORT"
    ),
}


class Refused(wire.Malformed):
    """A process that is not of this job. The argument is a word from the table of refusals."""


class Hello(NamedTuple):
    rank: int
    size: int
    host: str
    pid: int
    terms: dict[str, str]  # what all ranks must agree on
    master: str  # the address at which this rank finds the store's host
    patience: float  # seconds until this rank's deadline
    peer_info: bytes
    job: tuple[str, ...] = ()  # the launcher's ids, as NAME=value
    place: str = ""  # equal for ranks whose numbers for users mean the same
    user: int = 0

    def encode(self) -> bytes:
        terms = wire.pack(*(f"{name}={value}" for name, value in self.terms.items()))
        return wire.pack(*self[:4], terms, *self[5:8], wire.pack(*self.job), *self[9:])

    @classmethod
    def decode(cls, data: bytes) -> "Hello":
        try:
            *fields, job, place, user = wire.unpack(data)
            rank, size, host, pid, terms, master, patience, peer_info = fields
            pairs = dict(term.decode().split("=", 1) for term in wire.unpack(terms))
            who = int(rank), int(size), host.decode(), int(pid)
            whose = tuple(each.decode() for each in wire.unpack(job)), place.decode(), int(user)
            hello = cls(*who, pairs, master.decode(), float(patience), peer_info, *whose)
        except ValueError:
            raise wire.Malformed("not a hello") from None
        in_range = 0 <= hello.rank < hello.size <= MAX_SIZE and hello.patience >= 0
        if not (in_range and addresses.is_numeric(hello.master)):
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
    peers: list[bytes]
    # Not empty if some ranks found the master at this address, and others on loopback or by IPv4.
    outside_master: str


def name_ranks(ranks: Iterable[int], count: int = 0) -> str:
    """`count` is their number, if `ranks` has only the first of them."""
    ordered = sorted(set(ranks))
    count = max(count, len(ordered))
    shown = ", ".join(map(str, ordered[:_RANKS_SHOWN]))
    more = f" and {count - _RANKS_SHOWN} more" if count > _RANKS_SHOWN else ""
    return f"rank{'s' if count > 1 else ''} {shown}{more}"


def refusal(own: Hello, where: str, word: str) -> MismatchError:
    reason = _REFUSALS.get(word, _REFUSALS["secret"])
    ids = f" (rank {own.rank} has {', '.join(own.job)})" if word == "job" else ""
    return MismatchError(f"init: rank {own.rank} and rank 0 ({where}) {reason}{ids}")


def corruption(rank: int, where: str) -> Error:
    return Error(
        f"init: the link between rank {rank} and rank 0 ({where}) failed TLS's integrity check: "
        "bytes were altered, replayed or reordered on the way"
    )


def read_news(news: bytes | None) -> str:
    """Whom a rank waits for, by rank 0's last news."""
    try:
        count, *ranks = map(int, wire.unpack(news or b""))
    except ValueError:
        return "rank 0 to answer"
    return f"{name_ranks(ranks, count)} to join"


class Roster:
    """Rank 0's list of those who have come."""

    def __init__(self, applicant: Applicant, master: str) -> None:
        self._deadline = applicant.deadline
        self._started = self._news_time = time.monotonic()
        self._news_of = 0  # how many hellos there were at the last news
        self._reminder = Reminder(0, applicant.deadline)
        self._own = applicant.hello(master)
        self._hellos = [self._own]
        self._ranks = {0}
        self._size = self._own.size  # the largest that anybody gave
        self._job = _ids(self._own)
        self._users = {self._own.place: self._own.user}
        self._departed: list[Hello] = []
        self._refused: Counter[str] = Counter()
        self._doomed = False

    def admit(self, message: bytes) -> Hello:
        """Enter a hello, or raise `Malformed` and carry on as if it had not come."""
        if len(message) > MAX_HELLO_BYTES:
            raise wire.Malformed("too long for a hello")
        hello = Hello.decode(message)
        if _is_another_job(ids := _ids(hello), self._job):
            raise self.refuse("job")
        if self._users.setdefault(hello.place, hello.user) != hello.user:
            raise self.refuse("user")
        self._job |= ids
        self._doomed |= hello.rank in self._ranks or _terms(hello) != _terms(self._own)
        self._hellos.append(hello)
        self._ranks.add(hello.rank)
        self._size = max(self._size, hello.size)
        self._hasten(hello.patience)
        if self._doomed:
            self._hasten(_LINGER_WHEN_FULL if len(self._hellos) >= self._size else _LINGER)
        return hello

    def refuse(self, word: str, detail: str = "") -> Refused:
        reason = detail or f"The two {_REFUSALS[word]}"
        if reason not in self._refused:
            logs.warn(f"init: rank 0 turned a process away. {reason}")
        self._refused[reason] += 1
        return Refused(word)

    def news(self, where: str) -> bytes:
        """Warn if the wait is long. Return who is missing, if it is time to tell the others."""
        now = time.monotonic()
        if self._reminder.is_due():
            awaited = f"{name_ranks(self._missing())} of {self._size} to join {where}"
            self._reminder.waiting_for(awaited)
        # Ever more rarely, so that they fill no buffer of a rank that does not read.
        is_early = now - self._news_time < max(0.05, (now - self._started) / 8)
        if is_early or self._news_of == len(self._hellos):
            return b""
        self._news_time, self._news_of, missing = now, len(self._hellos), self._missing()
        return wire.pack(len(missing), *missing[:_RANKS_SHOWN])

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
        if fault := self._duplicates() or self._disagreements() or self._absences():
            return wire.pack(type(fault).__name__, f"init: {fault}", *getattr(fault, "ranks", []))
        peers = [hello.peer_info for hello in sorted(self._hellos, key=lambda hello: hello.rank)]
        return wire.pack("Table", keys.fresh(), self._outside_master(), *peers)

    def own_table(self, verdict: bytes) -> Table:
        return read_verdict(verdict, self._own)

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
        for reason, count in self._refused.items():
            message += f". Rank 0 turned away {count}. {reason}"
        return Timeout(message, missing)

    def _outside_master(self) -> str:
        outside = [h.master for h in self._hellos if not is_loopback(h.master)]
        # A rank prefers IPv4, so one that chose IPv6 has nothing else.
        if not outside or len({family(ip) for ip in outside}) > 1:
            return next((ip for ip in outside if family(ip) == socket.AF_INET6), "")
        return outside[0] if len(outside) < len(self._hellos) else ""


def _ids(hello: Hello) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in hello.job)}


def _is_another_job(ids: dict[str, str], known: dict[str, str]) -> bool:
    """Having no id shows nothing: a batch script may start a rank by ssh."""
    shared = ids.keys() & known.keys()
    return bool(ids and known and not shared) or any(ids[name] != known[name] for name in shared)


def _terms(hello: Hello) -> dict[str, str]:
    return {"the size": str(hello.size), **hello.terms}


def _process(hello: Hello) -> str:
    return f"pid {hello.pid} on {hello.host}"


def read_verdict(message: bytes, own: Hello) -> Table:
    """Return the table that rank 0 sent, or raise the error that it found."""
    try:
        kind, text, *rest = wire.unpack(message)
        if kind == b"Table":
            outside, *peers = rest
            if len(text) != keys.KEY_BYTES or len(peers) != own.size:
                raise wire.Malformed("its table has the wrong size")
            if outside and not addresses.is_numeric(outside.decode()):
                raise wire.Malformed("its address is not numeric")
            return Table(text, peers, outside.decode())
        reason, ranks = text.decode(), [int(rank) for rank in rest]
    except ValueError as error:
        raise Error(f"init: rank {own.rank} cannot trust rank 0's answer: {error}") from None
    if kind == b"MismatchError":
        raise MismatchError(reason)
    raise (Timeout if kind == b"Timeout" else PeerError)(reason, ranks)
