"""Which numeric addresses a rank connects to and listens on."""

from __future__ import annotations

import socket
import time

from plait.errors import UsageError

LOOPBACK = "127.0.0.1"
_DNS_PATIENCE = 20.0  # a cluster may publish a name a little after it starts the process
_SIOCGIFADDR = 0x8915


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_numeric(host: str) -> bool:
    try:
        socket.inet_pton(family(host), host)
    except (OSError, ValueError):
        return False
    return True


def is_loopback(address: str) -> bool:
    return address == "::1" or address.removeprefix("::ffff:").startswith("127.")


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


def of_interface(name: str) -> str:
    """Return an interface's IPv4 address, or else an IPv6 one that needs no scope."""
    import fcntl

    names = [known for _, known in socket.if_nameindex()]
    if name.partition(":")[0] not in names:
        raise UsageError(f"interface={name!r} does not exist; this host has {', '.join(names)}")
    try:
        with socket.socket() as probe:
            request = name.encode().ljust(40, b"\0")
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    except OSError:
        if found := _ipv6_addresses(name):
            return found[0]
    raise UsageError(f"interface={name!r} has no address")


def _ipv6_addresses(interface: str) -> list[str]:
    from pathlib import Path

    table = Path("/proc/net/if_inet6")
    rows = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    return [
        socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0]))
        for row in rows
        if row[-1] == interface and not row[0].startswith("fe80")
    ]
