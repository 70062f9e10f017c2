"""What a job's ranks are doing, and who holds them up. Ranks are those of the job's first group."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from graphlib import CycleError, TopologicalSorter
from typing import Literal

import msgspec

from plait.errors import Error, MismatchError, PeerError
from plait.runtime import hosts, outsider
from plait.runtime.door import Pass

State = Literal["waiting", "running", "unresponsive", "dead", "finished"]

_ASKED_AT_ONCE = 128
# The ranks answer one after another, so a shorter wait may be over before the last has.
_LEAST_WAIT_SECONDS = 0.1
_LEAST_DEADLOCK_SECONDS = 1.0


class _Call(msgspec.Struct):
    call: str
    group: int
    sequence: int | None
    """Of a collective, in its group."""
    blocks: bool
    age_ms: int
    stall_ms: int
    awaited: list[int]


class _Group(msgspec.Struct):
    id: int
    issued: int
    members: list[int]
    """Empty unless a collective is in flight."""
    failure: str


class Report(msgspec.Struct):
    """As native/engine/faults/report.cpp writes it."""

    last_call: str
    calls: list[_Call]
    groups: list[_Group]
    finished: list[int]
    """The ranks that have told this one that they end normally."""


class Rank(msgspec.Struct):
    rank: int
    host: str
    pid: int
    address: str
    state: State
    call: str | None = None
    """The one that it waits in, or else its last."""
    waits_for: list[int] = []
    waiting_seconds: float | None = None
    waiting_since: float | None = None
    """In seconds since 1970, by the clock of the host that asks."""
    in_flight: list[str] = []
    errors: list[str] = []
    """Why its open groups are broken, if any is."""


class Status(msgspec.Struct):
    size: int
    ranks: list[Rank]
    stragglers: list[int]
    """Ranks that others wait for, and that wait for nobody."""
    deadlock: list[int]
    """Ranks of which each waits for the next, and the last for the first."""


def ask(address: str, secret: str, timeout: float) -> Status:
    """Learn the job's ranks from the member at `address`, and ask each."""
    observer, encoded = outsider.read_directory(address, secret, time.monotonic() + timeout)
    peers = hosts.decode_peers(encoded)
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        answers = list(pool.map(lambda peer: _ask_rank(peer.door, observer, timeout), peers))
    return judge(peers, answers)


def _ask_rank(address: str, observer: Pass, timeout: float) -> tuple[Report | State, float]:
    try:
        answer = outsider.read_report(address, observer, time.monotonic() + timeout)
    except (PeerError, MismatchError):  # if it refuses, it has left the job or lost the port
        return "dead", 0
    except Error:
        return "unresponsive", 0
    return msgspec.json.decode(answer.decode(errors="replace"), type=Report), time.time()


def judge(peers: list[hosts.PeerInfo], answers: list[tuple[Report | State, float]]) -> Status:
    """Each answer comes with its time."""
    reports = {rank: each for rank, (each, _) in enumerate(answers) if isinstance(each, Report)}
    finished = {rank for report in reports.values() for rank in report.finished}
    issued = {(r, group.id): group.issued for r, each in reports.items() for group in each.groups}
    ranks, stalls = [], {}
    for rank, (peer, (answer, when)) in enumerate(zip(peers, answers, strict=True)):
        ranks.append(own := Rank(rank, peer.hostname, peer.pid, peer.door, "running"))
        if not isinstance(answer, Report):
            own.state = "finished" if answer == "dead" and rank in finished else answer
            continue
        own.call = answer.last_call or None
        own.in_flight = [call.call for call in answer.calls]
        own.errors = sorted({group.failure for group in answer.groups if group.failure})
        if blocking := [call for call in answer.calls if call.blocks]:
            longest = max(blocking, key=lambda call: call.age_ms)
            own.state, own.call = "waiting", longest.call
            own.waiting_seconds = longest.age_ms / 1000
            own.waiting_since = round(when - own.waiting_seconds, 3)
            awaited = (_awaited(call, answer, issued) for call in blocking)
            own.waits_for = sorted(set().union(*awaited) - {rank})
            stalls[rank] = longest.stall_ms / 1000
    held_up = [ranks[rank] for rank, stall in stalls.items() if stall >= _LEAST_WAIT_SECONDS]
    stragglers = sorted({rank for each in held_up for rank in each.waits_for} - set(stalls))
    stuck = {r: ranks[r].waits_for for r, s in stalls.items() if s >= _LEAST_DEADLOCK_SECONDS}
    return Status(len(ranks), ranks, stragglers, [] if stragglers else _circle(stuck))


def _awaited(call: _Call, report: Report, issued: dict[tuple[int, int], int]) -> list[int]:
    """A collective waits for those that have not begun it, whoever is next in its algorithm."""
    if (sequence := call.sequence) is None:
        return call.awaited

    def has_begun(rank: int) -> bool:
        count = issued.get((rank, call.group))
        return count is not None and (count - sequence - 1) % (1 << 32) < 1 << 31

    members = next((group.members for group in report.groups if group.id == call.group), [])
    return [rank for rank in members if not has_begun(rank)] or call.awaited


def _circle(waits: dict[int, list[int]]) -> list[int]:
    try:
        TopologicalSorter(waits).prepare()
    except CycleError as error:
        circle: list[int] = error.args[1][:0:-1]
        first = circle.index(min(circle))
        return circle[first:] + circle[:first]
    return []
