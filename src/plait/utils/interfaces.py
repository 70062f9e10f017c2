"""This host's network interfaces and their addresses."""

import socket
from typing import NamedTuple

from plait.errors import UsageError

PORTS = range(20_000, 32_768)
"""Where a port must follow from a job's name or key: below those that Linux hands out."""

_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


class Address(NamedTuple):
    interface: str
    number: int
    ip: str

    def __str__(self) -> str:
        return f"{self.ip} ({self.interface})"


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_loopback(ip: str) -> bool:
    return ip == "::1" or ip.removeprefix("::ffff:").startswith("127.")


def addresses() -> list[Address]:
    """Each interface's first IPv4 address, and then the IPv6 ones that need no scope."""
    found = (Address(name, index, _ipv4_of(name)) for index, name in socket.if_nameindex())
    return [address for address in found if address.ip] + _ipv6_addresses()


def address_of(interface: str) -> str:
    names = [name for _, name in socket.if_nameindex()]
    if interface.partition(":")[0] not in names:
        raise UsageError(
            f"interface={interface!r} does not exist; this host has {', '.join(names)}"
        )
    if ip := _ipv4_of(interface):
        return ip
    for address in (known := addresses()):
        if address.interface == interface:
            return address.ip
    raise UsageError(
        f"interface={interface!r} has no address; this host has {', '.join(map(str, known))}"
    )


def prefix_of(interface: str, ip: str) -> int:
    """How many of the address's bits name its subnet; 0 if that is unknown."""
    packed = socket.inet_pton(family(ip), ip).hex()
    if family(ip) == socket.AF_INET6:
        return next((int(row[2], 16) for row in _ipv6_table() if row[0] == packed), 0)
    mask = _ipv4_of(interface, _SIOCGIFNETMASK)
    return int.from_bytes(socket.inet_aton(mask)).bit_count() if mask else 0


def _ipv4_of(interface: str, what: int = _SIOCGIFADDR) -> str:
    import fcntl

    try:
        with socket.socket() as probe:
            request = interface.encode().ljust(40, b"\0")
            return socket.inet_ntoa(fcntl.ioctl(probe, what, request)[20:24])
    except OSError:
        return ""


def _ipv6_table() -> list[list[str]]:
    from pathlib import Path

    table = Path("/proc/self/net/if_inet6")  # `subset=pid` hides /proc/net
    return [line.split() for line in table.read_text().splitlines()] if table.exists() else []


def _ipv6_addresses() -> list[Address]:
    return [
        Address(row[-1], int(row[1], 16), socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0])))
        for row in _ipv6_table()
        if not row[0].startswith("fe80")
    ]
