"""The NICs that carry a rank's data, and the rails that they form with a peer's."""

import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait import _engine
from plait.errors import UsageError
from plait.runtime.settings import Settings
from plait.utils import interfaces

_ANY = 1 << 32


class Nic(NamedTuple):
    name: str
    """An interface's, or a libfabric domain's."""
    ip: str
    prefix: int = 0
    """The length of its subnet's, where a host has several NICs."""
    mbit: int = 0
    stream_mbit: int = 0
    """In all and for one connection; 0 if it is unknown."""
    port: int = 0
    provider: str = ""
    """Of libfabric."""

    def encode(self) -> str:
        return "\t".join(map(str, self))

    @classmethod
    def decode(cls, text: str) -> "Nic":
        name, ip, *numbers, provider = text.split("\t")
        prefix, mbit, stream_mbit, port = (int(number) & 0xFFFF_FFFF for number in numbers)
        return cls(name, ip, prefix, mbit, stream_mbit, port & 0xFFFF, provider)


class Rail(NamedTuple):
    """A NIC of each of two ranks, by their numbers."""

    own: int
    peer: int
    mbit: float
    """Its part of their speeds; 0 if those are unknown."""


class Speed(NamedTuple):
    """Of what one host sends, in Mbit/s; 0 if it is unknown."""

    total: float
    stream: float
    """To one rank."""
    rails: int


def is_rdma(provider: str) -> bool:
    return bool(provider) and provider.partition(";")[0] not in ("tcp", "net", "udp", "sockets")


def named(settings: Settings) -> list[str]:
    names = list(dict.fromkeys(filter(None, map(str.strip, settings.interface.split(",")))))
    if len(names) > _engine.MAX_RAILS:
        raise UsageError(f"interface has {len(names)} names; the limit is {_engine.MAX_RAILS}")
    return names


def addresses_of(names: Sequence[str]) -> dict[str, str]:
    """The address of each that has one here. One setting serves hosts with different NICs."""
    found, first_error = {}, None
    for name in names:
        try:
            found[name] = interfaces.address_of(name)
        except UsageError as error:
            first_error = first_error or error
    if first_error and not found:
        raise first_error
    return found


def at(ip: str, name: str = "", *, with_prefix: bool = False) -> Nic:
    """The NIC that has this address."""
    if not ip or interfaces.is_loopback(ip):
        return Nic(name or "lo", ip)
    from plait.utils import cards

    name = name or next((each.interface for each in interfaces.addresses() if each.ip == ip), "")
    prefix = interfaces.prefix_of(name, ip) if name and with_prefix else 0
    speed = cards.speed_of(name.partition(":")[0]) if name else cards.Speed()
    return Nic(name, ip, prefix, speed.total, speed.stream)


def for_tcp(names: Sequence[str], address: str) -> list[Nic]:
    """`address` is where the rank listens, and its NIC comes first."""
    others = {ip: name for name, ip in addresses_of(names).items() if ip != address}
    first = at(address, with_prefix=bool(others))
    return [first, *(at(ip, name, with_prefix=True) for ip, name in others.items())]


def rails(own: Sequence[Nic], peer: Sequence[Nic], *, is_lower: bool) -> list[Rail]:
    """Both ranks get the same ones in the same order. `is_lower` is true for one of the two.

    NICs pair up within each subnet that both hosts are on. If there is none, a router joins them,
    and they pair up in order. Where one host has more, the other's NICs serve several rails.
    """
    pairs = _pairs(own, peer) if is_lower else [(i, j) for j, i in _pairs(peer, own)]
    own_uses, peer_uses = Counter(i for i, _ in pairs), Counter(j for _, j in pairs)
    found = [
        Rail(i, j, min(_share(own[i], own_uses[i]), _share(peer[j], peer_uses[j])))
        for i, j in pairs
    ]
    return found if all(rail.mbit for rail in found) else [r._replace(mbit=0) for r in found]


def speed_between(own: Sequence[Nic], peer: Sequence[Nic]) -> Speed:
    """Where the peer's NICs do not tell their speed, they are taken to be no slower."""
    peer = [nic if nic.mbit else nic._replace(mbit=_ANY, stream_mbit=_ANY) for nic in peer]
    found = rails(own, peer, is_lower=True)
    total = min(
        sum(own[i].mbit for i in {rail.own for rail in found}),
        sum(peer[j].mbit for j in {rail.peer for rail in found}),
    )
    stream = sum(rail.mbit for rail in found)
    return Speed(total if stream else 0, stream, len(found))


def _share(nic: Nic, rails: int) -> float:
    return min(nic.mbit / rails, nic.stream_mbit)


def _pairs(first: Sequence[Nic], second: Sequence[Nic]) -> list[tuple[int, int]]:
    for are_joined in (_share_a_subnet, _share_a_family):
        groups: dict[tuple[int, ...], list[int]] = {}
        for i, nic in enumerate(first):
            if reached := tuple(j for j, other in enumerate(second) if are_joined(nic, other)):
                groups.setdefault(reached, []).append(i)
        if groups:
            return [
                (near[turn % len(near)], far[turn % len(far)])
                for far, near in groups.items()
                for turn in range(max(len(near), len(far)))
            ][: _engine.MAX_RAILS]
    return [(0, 0)]


def _share_a_family(first: Nic, second: Nic) -> bool:
    return interfaces.family(first.ip) == interfaces.family(second.ip)


def _share_a_subnet(first: Nic, second: Nic) -> bool:
    prefix = max(first.prefix, second.prefix)
    if not (prefix and first.ip and second.ip and _share_a_family(first, second)):
        return False
    family = interfaces.family(first.ip)
    one, other = (socket.inet_pton(family, nic.ip.partition("%")[0]) for nic in (first, second))
    return (int.from_bytes(one) ^ int.from_bytes(other)).bit_length() <= 8 * len(one) - prefix
