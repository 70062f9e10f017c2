"""Which numeric addresses a rank connects to and listens on."""

from __future__ import annotations

import contextlib
import socket
import time

from plait import interfaces
from plait.errors import UsageError
from plait.interfaces import family, is_loopback

LOOPBACK = "127.0.0.1"
_DNS_PATIENCE = 20.0  # a cluster may publish a name a little after it starts the process
_NOWHERE = "198.51.100.1", "2001:db8::1"  # reserved for examples, so only a default route has them


def is_numeric(host: str) -> bool:
    try:
        socket.inet_pton(family(host), host)
    except (OSError, ValueError):
        return False
    return True


def resolve(host: str, deadline: float, *, one_machine: bool) -> list[str]:
    """Return the addresses of the store's host, IPv4 first so that ranks choose alike."""
    if is_numeric(host) and (is_loopback(host) or not one_machine):
        return [{"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)]
    if one_machine or host == "localhost":
        return [LOOPBACK]
    deadline = min(deadline, time.monotonic() + _DNS_PATIENCE)
    while True:
        try:
            # Bytes, because a str makes Python import its IDNA codec.
            found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise UsageError(f"cannot resolve the master's name {host!r}: {error}") from None
            time.sleep(0.2)
        else:
            return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=family)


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
