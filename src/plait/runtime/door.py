"""Where outsiders reach this process: `plait status`, and newcomers. `outsider.py` is their side.

An outsider proves the user's secret. Where the user gave none, it proves the key file, or the
kernel vouches that it is the same user on the same host.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from plait import _engine
from plait.errors import UsageError
from plait.runtime import keys
from plait.utils.interfaces import family, is_loopback

if TYPE_CHECKING:
    from plait.runtime.channel import Channel

_TICK_SECONDS = 0.1  # between two looks for Ctrl-C


class Address(NamedTuple):
    ip: str
    port: int
    door: int
    """Random, so that it misses a later job that has the port. It is no secret."""

    def __str__(self) -> str:
        return f"{f'[{self.ip}]' if ':' in self.ip else self.ip}:{self.port}/{self.door:016x}"

    @classmethod
    def parse(cls, text: str) -> Address:
        try:
            place, door = text.strip().split("/")
            ip, port = place.rsplit(":", 1)
            address = cls(ip.removeprefix("[").removesuffix("]"), int(port), int(door, 16))
            socket.inet_pton(family(address.ip), address.ip)
            if 0 < address.port < 1 << 16 and len(door) == 16 and door.isalnum():
                return address
        except (AttributeError, OSError, TypeError, ValueError):
            pass
        raise UsageError(
            f"{text!r} is not the address of a rank: expected what g.address gives, "
            "such as 10.0.0.1:40123/3f9a1c2e5b7d4a60"
        )

    @property
    def socket_name(self) -> str:
        return f"plait-door-{self.door:016x}"


class Pass(NamedTuple):
    """A key, and the name by which TLS asks for it."""

    name: str
    key: bytes

    @classmethod
    def of_secret(cls, secret: str) -> Pass:
        return cls("plait secret", keys.of_secret(secret, b"door"))

    @classmethod
    def of_key_file(cls, content: str) -> Pass:
        return cls.of_secret(content)._replace(name="plait key file")

    @classmethod
    def of_observer(cls, key: bytes) -> Pass:
        """It gets a job's reports, and nothing else."""
        return cls(f"plait observer {keys.derive(key, b'name')[:8].hex()}", key)


class Door:
    """The jobs that follow each other as a group grows share one. It closes with the last."""

    def __init__(self, ip: str, secret: str) -> None:
        self._address = Address(ip, 0, int.from_bytes(os.urandom(8)))
        self._secret = secret
        is_launchers = os.environ.get("PLAIT_SECRET_SOURCE") == "launcher"
        self._has_users_secret = bool(secret) and not (
            is_launchers and secret == os.environ.get("PLAIT_SECRET")
        )
        self._lacks_key_file = not (self._has_users_secret or is_loopback(ip))
        self._native: _engine.Door | None = None
        self._tenants: list[Tenant] = []
        self._opening = _thread.allocate_lock()

    def open(self) -> str:
        """Return the address. A job of one opens its door only when that is asked for."""
        if not self._tenants:
            raise UsageError("the group is closed")
        with self._opening:
            if self._native is None:
                ip, _, number = self._address
                name = self._address.socket_name
                self._native = _engine.Door(number, name, ip, not self._has_users_secret)
                self._address = self._address._replace(port=self._native.port)
                if self._secret:
                    self._native.add_key(*Pass.of_secret(self._secret))
                for tenant in self._tenants:
                    tenant.announce()
        return str(self._address)

    @property
    def address(self) -> str:
        """For the user, who may take it to another host. So the key file is made, if it serves."""
        address = self.open()
        assert self._native
        self._read_key_file(self._native, make=True)
        return address

    def _read_key_file(self, native: _engine.Door, *, make: bool) -> None:
        if self._lacks_key_file:
            from plait.runtime import keyfile

            with contextlib.suppress(UsageError):  # an outsider that is refused is told what to do
                if content := keyfile.secret(make=make):
                    native.add_key(*Pass.of_key_file(content))
                    self._lacks_key_file = False

    def accept(self, timeout: float) -> Channel | None:
        """The newcomer that has waited longest. Each has proved the key."""
        from plait.runtime.channel import Channel

        deadline = time.monotonic() + timeout
        while self.open() and self._native:
            left = max(0.0, deadline - time.monotonic())
            if taken := self._native.take_newcomer(min(left, _TICK_SECONDS)):
                descriptor, session = taken
                channel = Channel(socket.socket(fileno=descriptor), session, self._address.ip)
                if not channel.is_closed():
                    return channel
                channel.close()
            elif not left:
                break
        return None


class Tenant:
    """One endpoint's hold on a door."""

    def __init__(self, door: Door) -> None:
        self.door = door
        self._job: tuple[Pass, _engine.Endpoint, Sequence[bytes]] | None = None
        door._tenants.append(self)

    def serve(self, endpoint: _engine.Endpoint, key: bytes, peers: Sequence[bytes]) -> None:
        """From now on the door answers for this job. `peers` has each rank's `PeerInfo`."""
        self._job = Pass.of_observer(keys.derive(key, b"observer")), endpoint, peers
        self.announce()

    def announce(self) -> None:
        if self._job and (native := self.door._native):
            self.door._read_key_file(native, make=False)  # the rendezvous may have made it
            observer, endpoint, peers = self._job
            if len(peers) == 1:  # it had no address when it met itself
                from plait.runtime.hosts import PeerInfo

                peers = [PeerInfo.decode(peers[0])._replace(door=str(self.door._address)).encode()]
            native.add_job(*observer, observer.key + b"\n".join(peers), endpoint)

    def leave(self) -> None:
        door, job, self._job = self.door, self._job, None
        if self in door._tenants:
            door._tenants.remove(self)
        if door._native and job:
            door._native.remove_job(job[0].name)
        if door._native and not door._tenants:
            door._native.close()
