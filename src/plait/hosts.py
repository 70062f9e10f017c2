"""What each rank tells the others about where it runs, and what follows from all their cards."""

import math
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plait.cgroups import Quota, cpu_limit, cpu_quotas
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

_CLOCK_REALTIME_COARSE, _CLOCK_MONOTONIC_COARSE = 5, 6


def this_host() -> tuple[str, int]:
    """The machine and the network namespace of this process."""
    return _boot_id() or _boot_time(), _network_namespace()


def usable_cores() -> int:
    """How many threads this process can keep busy, given its affinity and its CPU quota."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_limit()))


def _read_proc(name: str) -> str:
    """Empty where hidden: a /proc that is mounted `subset=pid` has only the processes' folders."""
    try:
        with open(f"/proc/{name}") as file:  # noqa: PTH123 (pathlib loads slowly)
            return file.read()
    except OSError:
        return ""


def _boot_id() -> str:
    return _read_proc("sys/kernel/random/boot_id").strip()


def _boot_time() -> str:
    """When the kernel started, to the nanosecond, which tells machines apart as a boot id does.

    The coarse clocks move only at a tick, so between two ticks their difference is exact. It
    changes when the clock is set; ranks that start on either side of that then use TCP.
    """
    offsets = _read_proc("self/timens_offsets").split()  # a time namespace shifts the clock
    shift = int(offsets[1]) * 10**9 + int(offsets[2]) if offsets else 0
    for _ in range(100):
        uptime = time.clock_gettime_ns(_CLOCK_MONOTONIC_COARSE)
        now = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        if uptime == time.clock_gettime_ns(_CLOCK_MONOTONIC_COARSE):
            return str(now - uptime + shift)
    return os.uname().nodename  # a sandbox whose clocks are all fine-grained


def _network_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/net").st_ino  # noqa: PTH116
    except OSError:
        return 0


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
    boot_time: str = ""
    """It is also the `machine` of a rank that cannot read the boot id."""
    quotas: tuple[Quota, ...] = ()
    file_limit: int = sys.maxsize

    @classmethod
    def of_this_process(cls, socket_name: str, ip: str, port: int) -> "Card":
        booted = _boot_time()
        place = os.uname().nodename, os.getpid(), _boot_id() or booted, _network_namespace()
        cores = sum(1 << core for core in os.sched_getaffinity(0))
        file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        file_limit = sys.maxsize if file_limit == resource.RLIM_INFINITY else file_limit
        return cls(*place, cores, socket_name, ip, port, booted, cpu_quotas(), file_limit)

    def encode(self) -> bytes:
        quotas = " ".join(f"{group:x}:{cores}" for group, cores in self.quotas)
        fields = (f"{field:x}" if isinstance(field, int) else str(field) for field in self[:-2])
        return "\0".join([*fields, quotas, f"{self.file_limit:x}"]).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> "Card":
        try:
            *fields, booted, quotas, file_limit = data.decode().split("\0")
            hostname, pid, machine, network, cores, name, ip, port = fields
            place = hostname, int(pid, 16), machine, int(network, 16), int(cores, 16)
            limits = tuple(map(_decode_quota, quotas.split()))
            return cls(
                *place, name, ip, int(port, 16) & 0xFFFF, booted, limits, int(file_limit, 16)
            )
        except ValueError:
            raise Error("init: a rank sent an address that cannot be read") from None

    @property
    def host(self) -> tuple[str, int]:
        """Equal for ranks that seem able to share memory. The first connection decides."""
        return self.machine, self.network


def _decode_quota(text: str) -> Quota:
    group, cores = text.split(":")
    if not 0 < float(cores) < math.inf:
        raise ValueError(text)
    return Quota(int(group, 16), float(cores))


def decode_cards(encoded: Iterable[bytes]) -> list[Card]:
    """A job's cards. A rank that cannot read its machine's boot id takes it from one that can."""
    cards = [Card.decode(card) for card in encoded]
    boot_ids = {card.boot_time: card.machine for card in cards if card.machine != card.boot_time}
    return [card._replace(machine=boot_ids.get(card.machine, card.machine)) for card in cards]


def on_one_host(cards: Sequence[Card]) -> bool:
    # Machines that were cloned while running differ in nothing but their address.
    outside = {card.ip for card in cards if not is_loopback(card.ip)}
    return len({card.host for card in cards}) == 1 and len(outside) <= 1


def assumed_topology(cards: Sequence[Card], settings: Settings, intel: bool) -> Topology:
    """Where nobody has calibrated: a usual processor, and 10 Gbit/s Ethernet between hosts."""
    machines: dict[str, list[Card]] = {}
    for card in cards:
        machines.setdefault(card.machine, []).append(card)
    alone = on_one_host(cards)
    places = [card.host if alone else (*card.host, card.ip) for card in cards]
    return Topology(
        renumbered(places),
        name="assumed",
        machines=renumbered(card.machine for card in cards),
        cores=[_cores_of_machine(ranks) for ranks in machines.values()],
        local=SHARED_MEMORY if settings.shares_memory else LOOPBACK,
        card=10 * GIGABIT,
        card_contention=USUAL_CONTENTION,
        processor=INTEL if intel and alone else Processor(),
        shared_memory=settings.shares_memory,
    )


def is_crowded(own: Card, cards: Sequence[Card]) -> bool:
    """Whether this rank and its rivals outnumber their cores, or the cores of a quota."""
    rivals = [card for card in cards if card.machine == own.machine and card.cores & own.cores]
    return len(rivals) > _count_cores(rivals) or is_throttled(own, cards)


def is_throttled(own: Card, cards: Sequence[Card]) -> bool:
    """Whether ranks that spin or yield while they wait would use up a quota of this rank's.

    The kernel then stops all of them for the rest of the period, so such a waiter must sleep.
    """
    for quota in own.quotas:
        sharers = [card for card in cards if card.machine == own.machine and _is_under(card, quota)]
        if quota.cores < min(len(sharers), _count_cores(sharers)):
            return True
    return False


def most_threads(own: Card, cards: Sequence[Card]) -> int:
    """How many threads this rank can keep busy: its cores, or its share of a quota."""
    sharers = _count_sharers(card for card in cards if card.machine == own.machine)
    return max(1, int(min(own.cores.bit_count(), _share(own, sharers))))


def _is_under(card: Card, quota: Quota) -> bool:
    return any(each.group == quota.group for each in card.quotas)


def _count_cores(cards: Iterable[Card]) -> int:
    cores = 0
    for card in cards:
        cores |= card.cores
    return cores.bit_count()


def _count_sharers(neighbours: Iterable[Card]) -> Counter[int]:
    return Counter(quota.group for card in neighbours for quota in card.quotas)


def _share(card: Card, sharers: Counter[int]) -> float:
    """The cores that a rank gets when each quota is split evenly among the ranks under it."""
    return min((quota.cores / sharers[quota.group] for quota in card.quotas), default=math.inf)


def _cores_of_machine(ranks: Sequence[Card]) -> int:
    sharers = _count_sharers(ranks)
    allowed = round(sum(_share(card, sharers) for card in ranks), 6)
    return max(1, math.ceil(min(_count_cores(ranks), allowed)))
