"""The newcomer's side of growing. `plait.join` has the terms."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence

from plait.errors import Error, MismatchError, PeerError, Timeout
from plait.launch import admission, bulletin, wire
from plait.launch.admission import Roster
from plait.runtime import network, outsider
from plait.runtime.channel import Channel
from plait.runtime.endpoint import Endpoint
from plait.runtime.group import Group
from plait.runtime.settings import Settings, resolve
from plait.runtime.tuning_inputs import TuningFiles
from plait.utils import logs

# A silent sponsor is given up before the other members give up on this newcomer.
_ROSTER_SECONDS = 4 * admission.OFFER_SECONDS
# Calling again shows whether the member has stopped, or its host has vanished.
_DIAL_SECONDS, _WAIT_SECONDS = 10.0, 30.0
_PAUSE_SECONDS = 0.002
_NOT_ASKED = "all members must call grow, and for enough newcomers"


class Newcomer:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings = settings
        self._started = time.monotonic()
        self._deadline = self._started + timeout
        self._warning_after = _WAIT_SECONDS
        self._own_ip = network.named_address(settings)
        self._schedules = TuningFiles.load(settings._replace(topology=""), 0).schedules
        self._setback = _NOT_ASKED

    def join(self, addresses: Sequence[str]) -> Group:
        """Ask these members in turn. `PeerError` says that none of them lives."""
        candidates = deque(addresses)
        while True:
            address = candidates.popleft()
            try:
                channel = outsider.dial(address, self._settings.secret, self._after(_DIAL_SECONDS))
            except PeerError:
                if not candidates:
                    raise
                continue
            except Timeout:
                self._setback = "it does not answer"
            else:
                with channel:
                    if group := self._apply(channel):
                        return group
            candidates.append(address)
            self._mind_the_time(address)

    def _after(self, seconds: float) -> float:
        return min(time.monotonic() + seconds, self._deadline)

    def _mind_the_time(self, address: str) -> None:
        waited = time.monotonic() - self._started
        facts = f"not admitted at {address} within {waited:.1f} s: {self._setback}"
        if time.monotonic() >= self._deadline:
            raise Timeout(f"join: this process was {facts}")
        if waited >= self._warning_after:
            self._warning_after = 4 * waited
            logs.warn(f"join: this process waits on, but was {facts}")
        time.sleep(_PAUSE_SECONDS)

    def _apply(self, channel: Channel) -> Group | None:
        with contextlib.ExitStack() as on_failure:
            try:
                channel.send(self._request(), self._deadline)
                endpoint = self._open(
                    channel, wire.unpack(channel.receive(self._after(_WAIT_SECONDS)))
                )
                on_failure.callback(endpoint.close)
                limit = time.monotonic() + _ROSTER_SECONDS
                channel.send(endpoint.peer_info, limit)
                rank, roster = wire.unpack(channel.receive(limit))
            except (OSError, EOFError):
                return None
            try:
                group = admission.commit(
                    endpoint, int(rank), Roster.decode(roster), self._schedules
                )
            except (PeerError, Timeout) as error:
                self._setback = f"the last attempt failed: {error}"
                return None
            on_failure.pop_all()
            return group

    def _request(self) -> bytes:
        terms, usual = (admission.terms(s, self._schedules) for s in (self._settings, Settings()))
        unset = {name for name in admission.ADOPTED if terms[name] == usual[name]}
        return admission.pack_terms({k: v for k, v in terms.items() if k not in unset})

    def _open(self, channel: Channel, answer: list[bytes]) -> Endpoint:
        if answer[0] == admission.REFUSED:
            raise MismatchError(f"join: {answer[1].decode()}")
        _, sponsors_ip, size, terms = answer
        jobs = resolve(admission.unpack_terms(terms))
        has_timeout = self._settings.timeout != Settings().timeout
        adopted = admission.ADOPTED if has_timeout else (*admission.ADOPTED, "timeout")
        settings = self._settings._replace(**{name: getattr(jobs, name) for name in adopted})
        ip = self._own_ip or sponsors_ip.decode() or channel.own_ip
        try:
            return Endpoint(settings, ip, int(size))
        except OSError as error:
            raise Error(f"join: this process cannot listen on {ip}: {error}") from error


def rejoin(settings: Settings) -> Group | None:
    """For a rank that has been started again. None if no group had formed, or none of it lives."""
    try:
        addresses = bulletin.addresses()
    except OSError as error:
        raise Error(f"init: a rank that was started again cannot ask plait run: {error}") from None
    if addresses:
        with contextlib.suppress(PeerError):
            return Newcomer(settings, settings.timeout).join(addresses)
        bulletin.post([])
    return None
