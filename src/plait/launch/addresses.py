"""Which numeric addresses a rank connects to and listens on."""

from __future__ import annotations

import contextlib
import socket
import time

from plait.errors import UsageError
from plait.launch.reminder import Reminder
from plait.utils import interfaces
from plait.utils.interfaces import family, is_loopback

LOOPBACK = "127.0.0.1"
WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
_NOWHERE = "198.51.100.1", "2001:db8::1"  # reserved for examples, so only a default route has them


def is_numeric(host: str) -> bool:
    try:
        socket.inet_pton(family(host), host)
    except (OSError, ValueError):
        return False
    return True


def resolve(host: str, deadline: float, *, one_machine: bool, rank: int = 0) -> list[str]:
    """Return the addresses of the store's host, the best first.

    It waits for a name that is unknown: a cluster may publish one long after it starts a process.
    """
    if is_numeric(host) and (is_loopback(host) or not one_machine):
        return [WILDCARDS.get(host, host)]
    if one_machine or host == "localhost":
        return [LOOPBACK]
    reminder = Reminder(rank, deadline)
    while True:
        try:
            return look_up(host)
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline or isinstance(error, UnicodeError):
                raise UsageError(f"cannot resolve the master's name {host!r}: {error}") from None
            reminder.waiting_for(f"the name of rank 0's host, {host!r}, to resolve: {error}")
            time.sleep(0.2)


def look_up(host: str) -> list[str]:
    """Those that this host has a way to come first, and of them IPv4, so ranks choose alike."""
    # Bytes, because a str makes Python import its IDNA codec.
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    ips = dict.fromkeys(str(entry[4][0]) for entry in found)
    return sorted(ips, key=lambda ip: (not _has_way_to(ip), family(ip)))


def _has_way_to(address: str) -> bool:
    """An IPv6-only host may have a link-local IPv4 address, at which no peer can call back."""
    try:
        source = route_to(address)
    except UsageError:
        return False
    is_confined = is_loopback(source) or source.startswith(("169.254.", "fe80:", "0.0.0.0"))
    return source == address or is_loopback(address) or not is_confined


def route_to(address: str) -> str:
    """Return the local address by which this host reaches `address`. No packet is sent."""
    try:
        with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f"no route to the master at {address}: {error.strerror}") from None


def outward() -> str:
    """Return the address of the default route, or else of the only interface, or else loopback."""
    for beyond in _NOWHERE:
        with contextlib.suppress(UsageError):
            return route_to(beyond)
    outside = [each for each in interfaces.addresses() if not is_loopback(each.ip)]
    return outside[0].ip if len({each.interface for each in outside}) == 1 else LOOPBACK
