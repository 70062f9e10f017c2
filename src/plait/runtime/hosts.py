"""What each rank tells the others about where it runs, and what follows from that."""

import math
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from plait import _engine
from plait.cost.tuning import GENERIC_CPU, Cpu
from plait.errors import Error
from plait.runtime.cgroups import Quota, cpu_limit, cpu_quotas
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.utils.interfaces import is_loopback

_CLOCK_REALTIME_COARSE, _CLOCK_MONOTONIC_COARSE = 5, 6


def this_host() -> tuple[str, int]:
    """The machine and the network namespace of this process."""
    return _boot_id() or _boot_time(), _network_namespace()


def usable_cores() -> int:
    """How many threads this process can keep busy, given its affinity and its CPU quota."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_limit()))


def _read_proc(name: str) -> str:
    """Empty if the file is missing, as most are when /proc is mounted `subset=pid`."""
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


class PeerInfo(NamedTuple):
    """A rank's host, resources and addresses. All ranks exchange theirs at start-up."""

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
    cached_message_bytes: int = GENERIC_CPU.cached_message_bytes
    stages_slowly: bool = GENERIC_CPU.stages_slowly
    stages_cached_slowly: bool = GENERIC_CPU.stages_cached_slowly
    """These three are from its cache, as it was before the ranks met."""
    nics: tuple[Nic, ...] = ()
    """Those that carry its data."""
    door: str = ""
    """Its `Group.address`."""

    @classmethod
    def of_this_process(
        cls, socket_name: str, ip: str, port: int, cpu: Cpu = GENERIC_CPU
    ) -> "PeerInfo":
        booted = _boot_time()
        file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        return cls(
            hostname=os.uname().nodename,
            pid=os.getpid(),
            machine=_boot_id() or booted,
            network=_network_namespace(),
            cores=sum(1 << core for core in os.sched_getaffinity(0)),
            socket_name=socket_name,
            ip=ip,
            port=port,
            boot_time=booted,
            quotas=cpu_quotas(),
            file_limit=sys.maxsize if file_limit == resource.RLIM_INFINITY else file_limit,
            cached_message_bytes=cpu.cached_message_bytes,
            stages_slowly=cpu.stages_slowly,
            stages_cached_slowly=cpu.stages_cached_slowly,
        )

    def encode(self) -> bytes:
        fields = self._asdict() | {
            "quotas": " ".join(f"{group:x}:{cores}" for group, cores in self.quotas),
            "nics": "\n".join(nic.encode() for nic in self.nics),
        }
        texts = (f"{each:x}" if isinstance(each, int) else each for each in fields.values())
        return "\0".join(texts).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> "PeerInfo":
        try:
            texts = zip(cls._fields, data.decode().split("\0"), strict=True)
            return cls._make(_DECODERS.get(name, str)(text) for name, text in texts)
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


_DECODERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(
        ("pid", "network", "cores", "file_limit", "cached_message_bytes"), partial(int, base=16)
    ),
    **dict.fromkeys(("stages_slowly", "stages_cached_slowly"), lambda text: bool(int(text))),
    "port": lambda text: int(text, 16) & 0xFFFF,
    "quotas": lambda text: tuple(map(_decode_quota, text.split())),
    "nics": lambda text: tuple(map(Nic.decode, text.splitlines()))[: _engine.MAX_RAILS],
}


def decode_peers(encoded: Iterable[bytes]) -> list[PeerInfo]:
    """A job's ranks. A rank that cannot read its machine's boot id takes it from one that can."""
    peers = [PeerInfo.decode(peer) for peer in encoded]
    boot_ids = {peer.boot_time: peer.machine for peer in peers if peer.machine != peer.boot_time}
    return [peer._replace(machine=boot_ids.get(peer.machine, peer.machine)) for peer in peers]


def on_one_host(peers: Sequence[PeerInfo]) -> bool:
    # Machines that were cloned while running differ in nothing but their address.
    outside = {peer.ip for peer in peers if not is_loopback(peer.ip)}
    return len({peer.host for peer in peers}) == 1 and len(outside) <= 1


def is_encrypted(own: PeerInfo, peer: PeerInfo, settings: Settings) -> bool:
    """Whether a connection that this rank dials is. The kernel keeps its own addresses at home."""
    return settings.encrypt != "off" and not is_loopback(peer.ip) and peer.ip != own.ip


def is_crowded(own: PeerInfo, peers: Sequence[PeerInfo]) -> bool:
    """Whether the ranks that share this one's cores or CPU quota oversubscribe them."""
    sharers = [peer for peer in peers if peer.machine == own.machine and peer.cores & own.cores]
    return len(sharers) > _count_cores(sharers) or is_throttled(own, peers)


def is_throttled(own: PeerInfo, peers: Sequence[PeerInfo]) -> bool:
    """Whether ranks that spin or yield while they wait would use up a quota of this rank's.

    The kernel then stops all of them for the rest of the period, so such a waiter must sleep.
    """
    for quota in own.quotas:
        sharers = [peer for peer in peers if peer.machine == own.machine and _is_under(peer, quota)]
        if quota.cores < min(len(sharers), _count_cores(sharers)):
            return True
    return False


def most_threads(own: PeerInfo, peers: Sequence[PeerInfo]) -> int:
    """How many threads this rank can keep busy: its cores, or its share of a quota."""
    sharers = _count_sharers(peer for peer in peers if peer.machine == own.machine)
    return max(1, int(min(own.cores.bit_count(), _share(own, sharers))))


def cores_to_measure_on(own: PeerInfo, peers: Sequence[PeerInfo]) -> tuple[int, int] | None:
    """Two cores of this host's ranks. None if this rank is alone, or they cannot run at once."""
    neighbours = [peer for peer in peers if peer.host == own.host]
    if len(neighbours) < 2 or any(quota.cores < 2 for quota in own.quotas):
        return None
    pairs = (
        (first, second)
        for first in _numbers_of(own.cores)
        for peer in neighbours
        if peer is not own
        for second in _numbers_of(peer.cores)
    )
    # Two threads of one core share its caches, which ranks seldom do.
    return next(((a, b) for a, b in pairs if a != b and _core_of(a) != _core_of(b)), None)


def _numbers_of(cores: int) -> list[int]:
    return [number for number in range(cores.bit_length()) if cores >> number & 1]


def _core_of(number: int) -> str:
    path = f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
    try:
        with open(path) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return str(number)


def _is_under(peer: PeerInfo, quota: Quota) -> bool:
    return any(each.group == quota.group for each in peer.quotas)


def _count_cores(peers: Iterable[PeerInfo]) -> int:
    cores = 0
    for peer in peers:
        cores |= peer.cores
    return cores.bit_count()


def _count_sharers(neighbours: Iterable[PeerInfo]) -> Counter[int]:
    return Counter(quota.group for peer in neighbours for quota in peer.quotas)


def _share(peer: PeerInfo, sharers: Counter[int]) -> float:
    """The cores that a rank gets when each quota is split evenly among the ranks under it."""
    return min((quota.cores / sharers[quota.group] for quota in peer.quotas), default=math.inf)


def cores_of_machine(ranks: Sequence[PeerInfo]) -> int:
    sharers = _count_sharers(ranks)
    allowed = round(sum(_share(peer, sharers) for peer in ranks), 6)
    return max(1, math.ceil(min(_count_cores(ranks), allowed)))
