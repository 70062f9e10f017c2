"""A topology: where ranks run, and what joins them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from plait.errors import UsageError
from plait.topology.named import cluster_fields, fields_of
from plait.topology.network import Network, network_of
from plait.topology.parts import (
    ETHERNET,
    NO_PROCESSOR_LIMITS,
    SHARED_MEMORY,
    TIMES,
    Link,
    Node,
    Processor,
    Rate,
    Shared,
)

MAX_RANKS = 1 << 16

_LARGEST = 1e100  # sums and products of such numbers stay finite
_PROCESSOR = Processor()
_FIELDS = (
    *("hosts", "name", "machines", "cores", "local", "remote"),
    *("links", "card", "card_burst", "card_contention", "shared", "processor", "shared_memory"),
    "unit",
)


class Topology:
    """The machine that a group runs on. It must not be changed: `replace` makes another.

    ``hosts`` and ``machines`` give a number for each rank. Ranks on a host share a network card,
    which carries ``card`` bytes a second each way, and memory unless ``shared_memory`` is false.
    Ranks on a machine share its ``cores``: one count for all machines or one for each, and by
    default a core a rank. A machine is one host unless ``machines`` says otherwise, as it does for
    containers. A card loses the share ``card_contention`` of its speed in a call that has it
    receive from several ranks, as their streams then compete.

    The link between two ranks is ``links[source, target]``, or else ``local`` within a host and
    ``remote`` between hosts. Where that is None, other ranks' links relay the message.

    ``unit`` is the bandwidth that synthesis counts as a width of 1. Without it, plait finds one.
    """

    def __init__(
        self,
        hosts: Iterable[int],
        *,
        name: str = "custom",
        machines: Iterable[int] | None = None,
        cores: int | Sequence[int] | None = None,
        local: Link = SHARED_MEMORY,
        remote: Link | None = ETHERNET,
        links: Mapping[tuple[Any, Any], Link] | None = None,
        card: float = math.inf,
        card_burst: float = 0.0,
        card_contention: float = 0.0,
        shared: Iterable[Shared] = (),
        processor: Processor = _PROCESSOR,
        shared_memory: bool = True,
        unit: float | None = None,
    ) -> None:
        self.name = name
        self.hosts = renumbered(hosts)
        self.size = len(self.hosts)
        given = self.hosts if machines is None else tuple(machines)
        self.machines = renumbered(given)
        self.cores = _cores_of_each(given, cores)
        self.local = local
        self.remote = remote
        self.links: dict[tuple[Node, Node], Link] = dict(
            sorted((links or {}).items(), key=lambda item: [_in_order(end) for end in item[0]])
        )
        ends = (end for pair in self.links for end in pair)
        self.switches = tuple(dict.fromkeys(end for end in ends if isinstance(end, str)))
        """The names of the switches."""
        self.card = card
        self.card_burst = card_burst
        self.card_contention = card_contention
        self.shared = tuple(
            each._replace(sources=frozenset(each.sources), targets=frozenset(each.targets))
            for each in shared
        )
        self.processor = processor
        self.shared_memory = shared_memory
        self.unit = unit
        self._previous: dict[int, dict[int, int]] = {}
        self._networks: dict[bool, Network] = {}
        self._check()

    @classmethod
    def named(cls, name: str) -> Topology:
        """One of `dgx1`, `dgx2`, `ring:8`, `torus:4x4`, and so on: see docs/files.md."""
        return cls(**fields_of(name))

    @classmethod
    def of_links(cls, links: Mapping[tuple[Any, Any], Link], *, name: str = "custom") -> Topology:
        """Ranks and switches that nothing but these links limits. Each goes one way."""
        ranks = sorted({end for pair in links for end in pair if isinstance(end, int)})
        if not ranks:
            raise UsageError("no link has a rank at an end; a rank is a whole number")
        for expected, rank in enumerate(ranks):
            if rank != expected:
                raise UsageError(
                    f"ranks count from 0 without gaps, and rank {expected} has no link"
                )
        return cls(ranks, name=name, remote=None, links=links, processor=NO_PROCESSOR_LIMITS)

    @classmethod
    def cluster(cls, hosts: int, ranks_per_host: int = 1, *, gigabits: float = 10) -> Topology:
        """Hosts with a core for each rank, and one Ethernet card each on a switch."""
        return cls(**cluster_fields(hosts, ranks_per_host, gigabits))

    def __repr__(self) -> str:
        return f"<Topology {self.name!r}: {self.size} ranks on {self.host_count} hosts>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash((self.name, self.size))

    def replace(self, **changes: Any) -> Topology:
        """A copy with other values for some of the constructor's arguments."""
        return Topology(**self._fields() | changes)

    def restricted(self, ranks: Sequence[int]) -> Topology:
        """The topology of a group of these ranks, numbered in this order."""
        if list(ranks) == list(range(self.size)):
            return self
        place = {rank: number for number, rank in enumerate(ranks)}
        if len(place) != len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise UsageError(f"{self!r} has no group of the ranks {list(ranks)}")

        def inside(members: frozenset[int]) -> frozenset[int]:
            return frozenset(place[rank] for rank in members if rank in place)

        links = {
            (place[source], place[target]): link
            for (source, target), link in self.links.items()
            if source in place and target in place
        }
        shared = (
            s._replace(sources=inside(s.sources), targets=inside(s.targets)) for s in self.shared
        )
        return self.replace(
            hosts=[self.hosts[rank] for rank in ranks],
            machines=[self.machines[rank] for rank in ranks],
            links=links if len(ranks) == self.size else self._relays(ranks, links) | links,
            shared=[each for each in shared if each.sources and each.targets],
        )

    @cached_property
    def host_count(self) -> int:
        """The number of hosts."""
        return max(self.hosts) + 1

    @property
    def is_regular(self) -> bool:
        """Whether all links within hosts are alike, and all between them."""
        return (
            not self.links and not self.shared and (self.remote is not None or self.host_count == 1)
        )

    def evened(self) -> Topology:
        """A regular topology with about the same capacity, as rank 0 sees it."""
        if self.is_regular:
            return self
        outside = [rank for rank, host in enumerate(self.hosts) if host != 0]
        routes = [self.route(0, rank) for rank in outside]
        direct = [link for rank in outside if (link := self.link(0, rank))] or [ETHERNET]
        hops = sum(len(route) - 1 for route in routes) / len(routes) if routes else 1
        limits = [self.card, max(1.0, math.fsum(link.bandwidth for link in direct) / hops)]
        for each in self.shared:
            limits.append(max(1.0, each.bandwidth / len({self.hosts[r] for r in each.sources})))
        slowest = min(direct, key=lambda link: link.bandwidth)
        remote = slowest._replace(latency=slowest.latency * hops)
        return self.replace(remote=remote, links={}, shared=(), card=min(limits))

    def network(self, *, cores: bool = False) -> Network:
        """As a directed graph. With `cores`, a core's rate stands in where nothing else limits."""
        if cores not in self._networks:
            self._networks[cores] = network_of(self, cores=cores)
        return self._networks[cores]

    def core_rate(self, is_local: bool) -> float:
        """The bytes a second of long messages that a core sends."""
        processor = self.processor
        rate = processor.shm_rate if is_local and self.shared_memory else processor.tcp_rate
        return min(rate[-1][1] if isinstance(rate, tuple) else rate, 1e15)

    def link(self, source: int, target: int) -> Link | None:
        """The link from one rank to another, if they have one."""
        usual = self.local if self.hosts[source] == self.hosts[target] else self.remote
        return self.links.get((source, target), usual)

    def route(self, source: int, target: int) -> tuple[int, ...]:
        """The ranks that a message passes, ends included: fewest hops, then the widest links."""
        if self.link(source, target) is not None:
            return source, target
        if source not in self._previous:
            self._previous[source] = self._previous_hops(source)
        previous, way = self._previous[source], [target]
        if target not in previous:
            raise UsageError(f"{self!r} has no way from rank {source} to rank {target}")
        while way[-1] != source:
            way.append(previous[way[-1]])
        return tuple(reversed(way))

    def check_connected(self) -> None:
        hosts: dict[Node, Node] = dict(enumerate(self.hosts))
        hosts |= {name: name for name in self.switches}
        for is_outward in (True, False) if self.remote is None else ():
            following: dict[Node, list[Node]] = {}
            for pair in self.links:
                near, far = pair if is_outward else pair[::-1]
                following.setdefault(hosts[near], []).append(hosts[far])
            reached: set[Node] = {0}
            waiting: list[Node] = [0]
            while waiting:
                fresh = set(following.get(waiting.pop(), ())) - reached
                reached |= fresh
                waiting += fresh
            for rank in (rank for rank, host in enumerate(self.hosts) if host not in reached):
                source, target = (0, rank) if is_outward else (rank, 0)
                raise UsageError(f"no links lead from rank {source} to rank {target}")

    @cached_property
    def members(self) -> list[list[int]]:
        """The ranks of each host."""
        members: list[list[int]] = [[] for _ in range(self.host_count)]
        for rank, host in enumerate(self.hosts):
            members[host].append(rank)
        return members

    @cached_property
    def _onward(self) -> dict[int, list[tuple[int, float]]]:
        """The target and the bandwidth of each rank's `links`."""
        onward: dict[int, list[tuple[int, float]]] = {}
        for (source, target), link in self.links.items():
            onward.setdefault(source, []).append((target, link.bandwidth))
        return onward

    def _previous_hops(self, source: int) -> dict[int, int]:
        """For each rank that `source` can reach, the one before it on the way."""
        previous, widths = {source: source}, {source: math.inf}
        entered: set[int] = set()
        while widths:
            # Only the widest of the first ways into a host goes on to the host's other ranks.
            gates: dict[int, int] = {}
            for rank in sorted(widths, key=lambda rank: -min(widths[rank], self.local.bandwidth)):
                if self.hosts[rank] not in entered:
                    entered.add(self.hosts[rank])
                    gates[rank] = self.hosts[rank]
            reached: dict[int, float] = {}
            for rank, width in widths.items():
                mates = self.members[gates[rank]] if rank in gates else ()
                inside = ((mate, self.local.bandwidth) for mate in mates)
                for peer, bandwidth in (*inside, *self._onward.get(rank, ())):
                    if peer not in previous or min(width, bandwidth) > reached.get(peer, math.inf):
                        reached[peer] = min(width, bandwidth)
                        previous[peer] = rank
            widths = reached
        return previous

    def _relays(
        self, ranks: Sequence[int], links: Mapping[tuple[int, int], Link]
    ) -> dict[tuple[int, int], Link]:
        """Links in place of the routes that pass ranks outside a group."""
        members, relays = set(ranks), {}
        for i, source in enumerate(ranks if self.remote is None else ()):
            for j, target in enumerate(ranks):
                if (i, j) in links or len(route := self.route(source, target)) == 2:
                    continue
                if not members.issuperset(route):
                    hops = [link for link in map(self.link, route, route[1:]) if link]
                    slowest = min(hops, key=lambda link: link.bandwidth)
                    relays[i, j] = slowest._replace(latency=math.fsum(h.latency for h in hops))
        return relays

    def _fields(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in _FIELDS}

    def _check(self) -> None:
        if not 1 <= self.size <= MAX_RANKS:
            raise UsageError(f"a topology has 1 to {MAX_RANKS} ranks, not {self.size}")
        if len(self.machines) != self.size:
            raise UsageError(f"machines has {len(self.machines)} entries for {self.size} ranks")
        if len(set(zip(self.hosts, self.machines, strict=True))) != self.host_count:
            raise UsageError("the ranks of a host must all be on one machine")
        _check_number("card", self.card, is_rate=True)
        if self.unit is not None:
            _check_number("unit", self.unit, is_rate=True)
        _check_number("card_burst", self.card_burst, is_rate=False)
        if not 0 <= self.card_contention <= 0.9:
            raise UsageError(f"card_contention must be from 0 to 0.9, not {self.card_contention}")
        _check_numbers("processor", self.processor)
        _check_numbers("local", self.local)
        if self.remote:
            _check_numbers("remote", self.remote)
        for (source, target), link in self.links.items():
            ranks = (end for end in (source, target) if not isinstance(end, str))
            self._check_ranks(f"link {source}→{target}", ranks)
            if source == target:
                raise UsageError(f"link {source}→{target} joins a rank to itself")
            _check_numbers(f"link {source}→{target}", link)
        for each in self.shared:
            if not each.sources or not each.targets:
                raise UsageError(f"shared {each.name!r} needs ranks on both sides")
            self._check_ranks(f"shared {each.name!r}", each.sources | each.targets)
            _check_number(f"shared {each.name!r}: bandwidth", each.bandwidth, is_rate=True)
            _check_number(f"shared {each.name!r}: burst", each.burst, is_rate=False)

    def _check_ranks(self, what: str, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if not 0 <= rank < self.size:
                raise UsageError(f"{what}: {rank} is not one of the ranks 0 to {self.size - 1}")


def _in_order(node: Node) -> tuple[bool, Node]:
    return isinstance(node, str), node


def renumbered(labels: Iterable[object]) -> tuple[int, ...]:
    """Equal labels get equal numbers, from 0 in the order of their first places."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


def _cores_of_each(machines: Sequence[int], cores: int | Sequence[int] | None) -> tuple[int, ...]:
    ranks = Counter(machines)
    if cores is None:
        return tuple(ranks.values())
    if isinstance(cores, int):
        counts = (cores,) * len(ranks)
    elif all(0 <= machine < len(cores) for machine in ranks):
        counts = tuple(cores[machine] for machine in ranks)
    else:
        raise UsageError(f"cores has {len(cores)} entries, but there is a machine {max(ranks)}")
    if min(counts, default=1) < 1:
        raise UsageError(f"a machine has at least one core, not {min(counts)}")
    if max(counts, default=1) > _LARGEST:
        raise UsageError(f"cores must be at most {_LARGEST:g}")
    return counts


def _check_numbers(what: str, part: Link | Processor) -> None:
    for field, value in part._asdict().items():
        is_rate = field not in (*TIMES, "burst")
        _check_number(f"{what}: {field}", value, is_rate=is_rate)


def _check_number(what: str, value: Rate, *, is_rate: bool) -> None:
    if isinstance(value, tuple) and is_rate:
        sizes = [size for size, _ in value]
        if not sizes or sizes != sorted(set(sizes)) or not 0 <= sizes[0] <= sizes[-1] < math.inf:
            raise UsageError(f"{what} needs points [bytes, rate] in rising order of bytes")
        for _, rate in value:
            _check_number(what, rate, is_rate=True)
    elif not isinstance(value, int | float):
        raise UsageError(f"{what} must be a number, not {value!r}")
    elif is_rate and not value >= 1:
        raise UsageError(f"{what} must be at least 1 byte a second, not {value}")
    elif not is_rate and not 0 <= value < math.inf:
        raise UsageError(f"{what} must be zero or more, not {value}")
    elif _LARGEST < value < math.inf:
        raise UsageError(f"{what} must be at most {_LARGEST:g}")
