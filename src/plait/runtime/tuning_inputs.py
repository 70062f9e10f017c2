"""What a job's settings and hosts tell the tuning. Jobs and `plait explain` both ask here."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait import _engine
from plait.cost.tuning import Cpu, Platform
from plait.errors import UsageError
from plait.runtime import hosts, nics
from plait.runtime.settings import Settings
from plait.schedule import Schedule
from plait.topology import Link, Topology
from plait.topology.parts import ETHERNET, GIGABIT, LOOPBACK, SHARED_MEMORY, USUAL_CONTENTION
from plait.topology.topology import renumbered

_USUAL_MBIT = 10_000
# Round figures for a network that the kernel is no part of. `plait calibrate` measures them.
_RDMA = Link(latency=3e-6)
_RDMA_COSTS: dict[str, Any] = {"tcp_overhead": 0.5e-6, "tcp_rate": 50e9}


def assumed_topology(peers: Sequence[hosts.PeerInfo], settings: Settings) -> Topology:
    """The topology of a job that is given none: a typical processor, and the hosts' NICs."""
    machines: dict[str, list[hosts.PeerInfo]] = {}
    for peer in peers:
        machines.setdefault(peer.machine, []).append(peer)
    alone = hosts.on_one_host(peers)
    places = [peer.host if alone else (*peer.host, peer.ip) for peer in peers]
    topology = Topology(
        renumbered(places),
        machines=renumbered(peer.machine for peer in peers),
        cores=[hosts.cores_of_machine(ranks) for ranks in machines.values()],
        local=SHARED_MEMORY if settings.shares_memory else LOOPBACK,
        card_contention=USUAL_CONTENTION,
        shared_memory=settings.shares_memory,
    )
    return with_cards_of(peers, topology)


def with_cards_of(peers: Sequence[hosts.PeerInfo], topology: Topology) -> Topology:
    """A collective goes at the pace of its slowest host, so all are taken to have its rails."""
    of_hosts = list(dict(zip(topology.hosts, (peer.nics for peer in peers), strict=True)).values())
    pairs = zip(of_hosts, of_hosts[1:] + of_hosts[:1], strict=True) if len(of_hosts) > 1 else ()
    speeds = [nics.speed_between(own, other) for own, other in pairs if own and other]
    known = [speed for speed in speeds if speed.total]
    card = min((speed.total for speed in known), default=_USUAL_MBIT)
    stream = min((speed.stream for speed in known), default=card)
    name = f"cards of {card / 1000:g} Gbit/s" if known else "assumed"
    if known and (rails := min(speed.rails for speed in known)) > 1:
        name = f"{rails} cards a host, {card / 1000:g} Gbit/s in all"
    remote, processor = ETHERNET, topology.processor
    if provider := next((nic.provider for nic in of_hosts[0]), ""):
        name += f", by libfabric's {provider}"
    if nics.is_rdma(provider) and len(of_hosts) > 1:
        remote, processor = _RDMA, processor._replace(**_RDMA_COSTS)
    return topology.replace(
        name=name,
        card=card / 1000 * GIGABIT,
        remote=remote._replace(bandwidth=stream / 1000 * GIGABIT) if stream < card else remote,
        processor=processor,
    )


def grown_topology(
    given: Topology,
    old_peers: Sequence[hosts.PeerInfo],
    members: Sequence[int],
    peers: Sequence[hosts.PeerInfo],
    settings: Settings,
) -> Topology:
    """What is left of a job's `given` topology when newcomers follow its ranks `members`.

    A newcomer takes the place of a rank that its host has lost. If there is none, the rates stay.
    """
    places = list(members)
    for newcomer in peers[len(members) :]:
        fitting = (rank for rank, old in enumerate(old_peers) if old.host == newcomer.host)
        places += [rank for rank in fitting if rank not in places][:1]
    if len(places) == len(peers):
        return given.restricted(places)
    found = assumed_topology(peers, settings)
    if given.host_count == 1:  # it knows no network
        return found.replace(name=given.name, processor=given.processor, local=given.local)
    return given.evened().replace(hosts=found.hosts, machines=found.machines, cores=found.cores)


def agreed_cpu(own: Cpu, peers: Sequence[hosts.PeerInfo]) -> Cpu:
    """What sets the length of a slice counts only if all of a group's ranks announced the same."""
    announced = {
        (peer.cached_message_bytes, peer.stages_slowly, peer.stages_cached_slowly) for peer in peers
    }
    if len(announced) == 1 and hosts.on_one_host(peers):
        return Cpu(own.uncached_from_bytes, *announced.pop())
    return Cpu(own.uncached_from_bytes)


def platform_of(
    settings: Settings, topology: Topology, peers: Sequence[hosts.PeerInfo] | None = None
) -> Platform:
    """Without `peers`, the ranks are taken to run where the topology puts them."""
    return Platform.of(
        topology,
        one_host=hosts.on_one_host(peers) if peers else None,
        shared_memory=settings.shares_memory,
        peer_memory=settings.peer_memory == "auto",
        multicast=settings.multicast != "off",
    )


def too_limited_to_share(peers: Sequence[hosts.PeerInfo]) -> hosts.PeerInfo | None:
    """A rank that forces the job onto TCP: RLIMIT_FSIZE also bounds anonymous shared memory."""
    ranks_on = Counter(peer.host for peer in peers)
    for peer in peers:
        if ranks_on[peer.host] > 1 and peer.file_limit < _engine.segment_bytes(ranks_on[peer.host]):
            return peer
    return None


class TuningFiles(NamedTuple):
    """The contents of the files that PLAIT_TOPOLOGY and PLAIT_SCHEDULES name."""

    topology: Topology | None = None
    schedules: tuple[Schedule, ...] = ()

    @classmethod
    def load(cls, settings: Settings, size: int) -> "TuningFiles":
        if not settings.topology and not settings.schedules:
            return cls()
        from plait import formats  # it is slow to import

        topology = formats.load_topology(settings.topology) if settings.topology else None
        if topology and topology.size != size:
            raise UsageError(
                f"{settings.topology}: it has {topology.size} ranks, and the job {size}"
            )
        return cls(topology, formats.load_schedules(settings.schedules))

    def terms(self) -> dict[str, str]:
        """Digests that ranks compare at start-up, as each may have its own copy of a file."""
        topology = "none"
        if self.topology:
            from plait.formats.topology_file import digest

            topology = f"{self.topology.size} ranks, hash {digest(self.topology)}"
            if self.topology.switches:  # versions may settle ties between routings differently
                from importlib.metadata import version

                topology += f", priced with SciPy {version('scipy')}"
        digests = hash(tuple(schedule.digest for schedule in self.schedules)) & 0xFFFF_FFFF
        return {"topology": topology, "schedules": f"{len(self.schedules)}, hash {digests:x}"}
