"""The members' side of `Group.grow`. Each sponsors the newcomers that have come to its address."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import numpy as np

from plait.errors import Error, MismatchError, PeerError, Timeout
from plait.launch import admission, wire
from plait.launch.admission import Roster
from plait.launch.roster import name_ranks
from plait.runtime import hosts
from plait.runtime.channel import Channel
from plait.runtime.endpoint import Endpoint
from plait.runtime.group import Group
from plait.runtime.tuning_inputs import grown_topology
from plait.utils import logs
from plait.utils.interfaces import is_loopback

# A short timeout bounds the wait for newcomers, and must not break the group over a slow member.
_LEAST_PATIENCE = 2 * admission.OFFER_SECONDS
_COMMIT_SECONDS = 30.0  # a party that is silent for longer is given up, and the wait goes on
_LONGEST_PAUSE = 0.05
_WARNING_SECONDS = 30.0
_MAX_MESSAGE_BYTES = 1 << 14


class _Lobby:
    """The newcomers that wait at this member. Those that it hangs up on call again."""

    def __init__(self, group: Group) -> None:
        self.waiting: list[Channel] = []
        self._unheard: list[Channel] = []
        self._job = group._job
        self._terms = admission.terms(self._job.settings, self._job.files.schedules)

    def watch(self, seconds: float) -> None:
        while channel := self._job.door.accept(seconds):
            self._unheard.append(channel)
            seconds = 0
        for channel in self._unheard.copy():
            try:
                self._hear(channel)
            except TimeoutError:
                continue
            except (OSError, EOFError, ValueError):
                channel.close()
            self._unheard.remove(channel)
        for channel in [each for each in self.waiting if each.is_closed()]:
            self.waiting.remove(channel)
            channel.close()

    def _hear(self, channel: Channel) -> None:
        theirs = admission.unpack_terms(channel.receive(0, _MAX_MESSAGE_BYTES))
        differences = [
            f"{name}: {theirs.get(name, 'nothing')} on the newcomer; {value} in the job"
            for name, value in self._terms.items()
            if theirs.get(name, value if name in admission.ADOPTED else None) != value
        ]
        if not differences:
            self.waiting.append(channel)
            return
        reason = "the newcomer and the job disagree on " + ", and on ".join(differences)
        logs.warn(f"grow: a process from {channel.peer_ip} was turned away: {reason}")
        _tell(channel, wire.pack(admission.REFUSED, reason))
        channel.close()

    @contextlib.contextmanager
    def first(self, count: int) -> Iterator[list[Channel]]:
        chosen, self.waiting = self.waiting[:count], self.waiting[count:]
        try:
            yield chosen
        finally:
            for channel in chosen:
                channel.close()

    def close(self) -> None:
        for channel in self.waiting + self._unheard:
            channel.close()


def _tell(channel: Channel, message: bytes) -> None:
    with contextlib.suppress(OSError):  # the newcomer's absence shows in the next step
        channel.send(message, time.monotonic() + admission.OFFER_SECONDS)


def grow(group: Group, wanted: int, timeout: float) -> Group:
    with contextlib.closing(_Lobby(group)) as lobby:
        try:
            return _Growth(group, lobby, wanted, timeout).run()
        except BaseException as error:
            if not isinstance(error, Error):  # such as Ctrl-C; the others must not wait for ever
                group._communicator.abort([group.rank], "interrupted")
            raise


class _Growth:
    """Every choice follows from what the members have gathered, so all make the same."""

    def __init__(self, group: Group, lobby: _Lobby, wanted: int, timeout: float) -> None:
        self._group, self._job, self._lobby, self._wanted = group, group._job, lobby, wanted
        self._timeout, self._patience = timeout, max(timeout, _LEAST_PATIENCE)
        self._schedules = self._job.files.schedules
        self._started = time.monotonic()
        self._warning_after = max(min(_WARNING_SECONDS, timeout / 4), _LEAST_PATIENCE)
        self._trouble = ""
        """Why this member cannot take part in a larger group."""
        self._setback = ""
        """Why the last attempt failed."""

    def run(self) -> Group:
        while True:
            waiting = self._wait()
            if not self._wanted:
                return self._group._child(
                    range(self._group.size), ("grow", self._group._count("grow"))
                )
            ahead = sum(waiting[: self._group.rank])
            own = max(0, min(waiting[self._group.rank], self._wanted - ahead))
            with self._lobby.first(own) as guests:
                if larger := self._attempt(guests, self._group.size + ahead):
                    return larger

    def _wait(self) -> list[int]:
        """Return how many newcomers wait at each member, once there are enough."""
        pause = 0.0
        while True:
            self._lobby.watch(pause)
            waited = time.monotonic() - self._started
            is_late = waited >= self._timeout
            own = self._wanted, len(self._lobby.waiting), is_late, bool(self._trouble)
            news = self._group.allgather(np.array([own], "i8"), timeout=self._patience)
            wanted, waiting, late, troubled = news.T.tolist()
            if len(set(wanted)) > 1:
                raise MismatchError(_disagreement(wanted))
            if any(troubled):
                troubles = self._exchange(self._trouble.encode(errors="replace"))
                raise Error("grow: " + next(filter(None, troubles)).decode())
            if sum(waiting) >= self._wanted and not (any(late) and self._setback):
                return list(waiting)
            came = f"{min(sum(waiting), self._wanted)} of {self._wanted} newcomers"
            if any(late):
                setback = self._setback and f". The last attempt failed: {self._setback}"
                raise Timeout(f"grow: {came} came within {waited:.1f} s{setback}")
            if waited >= self._warning_after and self._group.rank == 0:
                self._warning_after = 4 * waited
                logs.warn(f"grow: after {waited:.0f} s, {came} have called plait.join")
            pause = min(max(0.001, waited / 10), _LONGEST_PAUSE, self._timeout - waited)

    def _exchange(self, own: bytes) -> list[bytes]:
        group, patience = self._group, self._patience
        lengths = group.allgather(np.array([len(own)], "i8"), timeout=patience).tolist()
        padded = np.frombuffer(own.ljust(max(lengths) + 1), "u1")
        rows = group.allgather(padded, stack=True, timeout=patience)
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def _attempt(self, guests: list[Channel], first_rank: int) -> Group | None:
        """`first_rank` is for the first of this member's guests."""
        ip, size = self._own_ip(guests), self._group.size + self._wanted
        with contextlib.ExitStack() as on_failure:
            endpoint, offers = None, []
            try:
                endpoint = Endpoint(self._job.settings, ip, size, door=self._job.door)
                on_failure.callback(endpoint.close)
                offers = [endpoint.peer_info, *self._invite(guests, ip, size)]
            except OSError as error:
                self._trouble = f"rank {self._group.rank} cannot listen on {ip}: {error}"
            roster = self._agree_on_roster(offers)
            if roster is None or endpoint is None:
                self._setback = "a newcomer ended or did not answer"
                return None
            for rank, guest in enumerate(guests, first_rank):
                _tell(guest, wire.pack(rank, roster.encode()))
            try:
                larger = admission.commit(endpoint, self._group.rank, roster, self._schedules)
            except (PeerError, Timeout) as error:
                # If it was a member that died, the next call on the old group says so to all.
                self._setback = str(error)
                return None
            except (Error, OSError, MemoryError) as error:
                self._trouble = f"rank {self._group.rank} cannot form the larger group: {error}"
                return None
            on_failure.pop_all()
            return larger

    def _own_ip(self, guests: list[Channel]) -> str:
        """Members on loopback share one host, and move to where another host has reached it."""
        reached = next((each.own_ip for each in guests if each.peer_ip != each.own_ip), "")
        outside = next(filter(None, self._exchange(reached.encode())), b"").decode()
        ip = self._job.peers[self._group._members[self._group.rank]].ip
        return outside if outside and is_loopback(ip) else ip

    def _invite(self, guests: list[Channel], ip: str, size: int) -> list[bytes]:
        """Return the offers of those that answer."""
        names = *admission.ADOPTED, "timeout"
        settings = admission.pack_terms({name: getattr(self._job.settings, name) for name in names})
        for guest in guests:
            own_host = ip if guest.peer_ip == guest.own_ip else ""
            _tell(guest, wire.pack(admission.INVITED, own_host, size, settings))
        offers, deadline = [], time.monotonic() + admission.OFFER_SECONDS
        for guest in guests:
            with contextlib.suppress(OSError, EOFError, ValueError, Error):
                offer = guest.receive(deadline, _MAX_MESSAGE_BYTES)
                hosts.PeerInfo.decode(offer)
                offers.append(offer)
        return offers

    def _agree_on_roster(self, offers: list[bytes]) -> Roster | None:
        """`offers` has this member's own, and then its guests'."""
        proposal = os.urandom(16), min(self._patience, _COMMIT_SECONDS)
        said = [wire.unpack(each) for each in self._exchange(wire.pack(*proposal, *offers))]
        members = [offer for each in said for offer in each[2:3]]
        parties = members + [offer for each in said for offer in each[3:]]
        if len(parties) < self._group.size + self._wanted:
            return None
        label, patience, *_ = said[0]
        key = self._job.derive_key(b"grow" + label)
        return Roster(key, len(members), float(patience), self._topology(parties), parties)

    def _topology(self, parties: list[bytes]) -> bytes:
        if (given := self._job.files.topology) is None:
            return b""
        from plait.formats import topology_file

        peers = hosts.decode_peers(parties)
        job, members = self._job, self._group._members
        return topology_file.encode(grown_topology(given, job.peers, members, peers, job.settings))


def _disagreement(wanted: list[int]) -> str:
    views = (
        f"grow({count}) on {name_ranks(r for r, each in enumerate(wanted) if each == count)}"
        for count in dict.fromkeys(wanted)
    )
    return "the ranks disagree on the number of newcomers: " + "; ".join(views)
