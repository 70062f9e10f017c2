"""What each rank tells the others about where it runs, and what follows from all their cards."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import Error
from plait.interfaces import is_loopback
from plait.settings import Settings
from plait.topology.parts import (
    GIGABIT,
    INTEL,
    LOOPBACK,
    SHARED_MEMORY,
    USUAL_CONTENTION,
    Processor,
)
from plait.topology.topology import Topology, renumbered


def this_host() -> tuple[str, int]:
    with open("/proc/sys/kernel/random/boot_id") as boot:  # noqa: PTH123 (pathlib loads slowly)
        return boot.read().strip(), os.stat("/proc/self/ns/net").st_ino  # noqa: PTH116


class Card(NamedTuple):
    hostname: str
    pid: int
    machine: str
    network: int
    """Its network namespace, within which an abstract socket can be reached."""
    cores: int
    """A bit for each core that it may run on."""
    socket_name: str
    ip: str
    port: int

    @classmethod
    def of_this_process(cls, socket_name: str, ip: str, port: int) -> "Card":
        machine, network = this_host()
        cores = sum(1 << core for core in os.sched_getaffinity(0))
        return cls(os.uname().nodename, os.getpid(), machine, network, cores, socket_name, ip, port)

    def encode(self) -> bytes:
        fields = (f"{field:x}" if isinstance(field, int) else field for field in self)
        return "\0".join(fields).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> "Card":
        try:
            hostname, pid, machine, network, cores, name, ip, port = data.decode().split("\0")
            numbers = int(network, 16), int(cores, 16)
            return cls(hostname, int(pid, 16), machine, *numbers, name, ip, int(port, 16) & 0xFFFF)
        except ValueError:
            raise Error("init: a rank sent an address that cannot be read") from None

    @property
    def host(self) -> tuple[str, int]:
        """Equal for ranks that seem able to share memory. The first connection decides."""
        return self.machine, self.network


def on_one_host(cards: Sequence[Card]) -> bool:
    # Machines that were cloned while running differ in nothing but their address.
    outside = {card.ip for card in cards if not is_loopback(card.ip)}
    return len({card.host for card in cards}) == 1 and len(outside) <= 1


def assumed_topology(cards: Sequence[Card], settings: Settings, intel: bool) -> Topology:
    """Where nobody has calibrated: a usual processor, and 10 Gbit/s Ethernet between hosts."""
    cores: dict[str, int] = {}
    for card in cards:
        cores[card.machine] = cores.get(card.machine, 0) | card.cores
    alone = on_one_host(cards)
    places = [card.host if alone else (*card.host, card.ip) for card in cards]
    return Topology(
        renumbered(places),
        name="assumed",
        machines=renumbered(card.machine for card in cards),
        cores=[mask.bit_count() for mask in cores.values()],
        local=SHARED_MEMORY if settings.shares_memory else LOOPBACK,
        card=10 * GIGABIT,
        card_contention=USUAL_CONTENTION,
        processor=INTEL if intel and alone else Processor(),
        shared_memory=settings.shares_memory,
    )


def is_crowded(own: Card, cards: Sequence[Card]) -> bool:
    """Whether the ranks that may take this one's cores outnumber the cores that they have."""
    rivals = [card for card in cards if card.machine == own.machine and card.cores & own.cores]
    cores = 0
    for rival in rivals:
        cores |= rival.cores
    return len(rivals) > cores.bit_count()
