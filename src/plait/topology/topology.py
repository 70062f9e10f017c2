"""A topology: where ranks run, and what joins them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from plait.errors import UsageError
from plait.topology import checks, routes
from plait.topology.parts import (
    ETHERNET,
    NO_PROCESSOR_LIMITS,
    SHARED_MEMORY,
    Link,
    Node,
    Processor,
    Shared,
    without_dead_ends,
)

# A job's start needs none of what the methods import.
if TYPE_CHECKING:
    from plait.topology.network import Network
    from plait.topology.ways import Ways

MAX_RANKS = 1 << 16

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

    An end of a link may also be a string, which names a switch. A switch forwards, and neither
    copies nor reduces. With switches, links alone join the hosts: there is no ``remote``, ``card``
    or ``shared``.

    ``processor`` is by default a usual server's. But there is no limit if there are switches, or
    links that such a core could not fill.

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
        processor: Processor | None = None,
        shared_memory: bool = True,
        unit: float | None = None,
    ) -> None:
        self.name = name
        self.hosts = renumbered(hosts)
        self.size = len(self.hosts)
        given = self.hosts if machines is None else tuple(machines)
        self.machines = renumbered(given)
        self.cores = checks.cores_of_each(given, cores)
        self.local = local
        listed = (((_node(a), _node(b)), link) for (a, b), link in (links or {}).items())
        self.links: dict[tuple[Node, Node], Link] = dict(
            sorted(listed, key=lambda item: [_in_order(end) for end in item[0]])
        )
        ends = (end for pair in self.links for end in pair)
        self.switches = tuple(dict.fromkeys(end for end in ends if isinstance(end, str)))
        """The names of the switches."""
        self.remote = None if self.switches and remote is ETHERNET else remote
        self.card = card
        self.card_burst = card_burst
        self.card_contention = card_contention
        self.shared = tuple(
            each._replace(sources=frozenset(each.sources), targets=frozenset(each.targets))
            for each in shared
        )
        self.processor = processor or _PROCESSOR
        self.shared_memory = shared_memory
        self.unit = unit
        self._previous: dict[int, dict[int, int]] = {}
        self._networks: dict[bool, Network] = {}
        self._check()
        if processor is None and (self.switches or self._outruns_a_core()):
            self.processor = NO_PROCESSOR_LIMITS

    @classmethod
    def named(cls, name: str) -> Topology:
        """One of `dgx1`, `dgx2`, `ring:8`, `torus:4x4`, and so on: see docs/files.md.

        In a mesh or a torus, the last dimension counts fastest. `fattree:4x8` has 8 spines, and
        `:uplink=` is by default the same as `:link=`. Links have 20 µs of latency, and each rank a
        usual core. With `:link=`, and for rails, fat trees and dragonflies, they have 1 µs, and
        there are no processor limits.
        """
        from plait.topology.named import fields_of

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
    def from_networkx(
        cls,
        graph: Any,
        *,
        ranks: Iterable[Hashable] | None = None,
        bandwidth: float | str | None = None,
        latency: float | str = 0.0,
    ) -> Topology:
        """From a NetworkX graph whose edges have a `bandwidth`, and may have a `latency`.

        Those are bytes a second and seconds, or text such as "25 GB/s"; the arguments are their
        defaults. `ranks` lists the nodes that are ranks, in order, and the others are switches. By
        default the switches are the nodes that are strings, or whose `switch` attribute is true.
        """
        from plait.topology.graphs import links_of_graph

        size, links = links_of_graph(graph, ranks, bandwidth, latency)
        name = str(graph.name or "custom")
        topology = cls(
            range(size), name=name, remote=None, links=links, processor=NO_PROCESSOR_LIMITS
        )
        topology.check_connected()
        return topology

    @classmethod
    def cluster(cls, hosts: int, ranks_per_host: int = 1, *, gigabits: float = 10) -> Topology:
        """Hosts with a core for each rank, and one Ethernet card each on a switch."""
        from plait.topology.named import cluster_fields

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
        """The topology of a group of these ranks, numbered in this order.

        It keeps the switches, and the other ranks that it needs as relays.
        """
        if list(ranks) == list(range(self.size)):
            return self
        place = {rank: number for number, rank in enumerate(ranks)}
        if len(place) != len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise UsageError(f"{self!r} has no group of the ranks {list(ranks)}")

        def inside(members: frozenset[int]) -> frozenset[int]:
            return frozenset(place[rank] for rank in members if rank in place)

        hosts, machines = ([each[rank] for rank in ranks] for each in (self.hosts, self.machines))
        if self.switches:
            return self.replace(hosts=hosts, machines=machines, links=self._links_among(ranks))
        links = {
            (place[source], place[target]): link
            for (source, target), link in self._direct.items()
            if source in place and target in place
        }
        shared = (
            s._replace(sources=inside(s.sources), targets=inside(s.targets)) for s in self.shared
        )
        return self.replace(
            hosts=hosts,
            machines=machines,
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
        if self.switches:  # its fastest way, as the real links' totals are priced beside it
            reach = self.ways.reach(0)
            fastest = max((reach.bandwidths[rank] for rank in outside), default=math.inf)
            latency = math.fsum(reach.latencies[rank] for rank in outside) / (len(outside) or 1)
            return self.replace(remote=Link(latency), links={}, card=fastest)
        lengths = [len(self.route(0, rank)) - 1 for rank in outside]
        direct = [link for rank in outside if (link := self.link(0, rank))] or [ETHERNET]
        hops = sum(lengths) / len(lengths) if lengths else 1
        limits = [self.card, max(1.0, math.fsum(link.bandwidth for link in direct) / hops)]
        for each in self.shared:
            limits.append(max(1.0, each.bandwidth / len({self.hosts[r] for r in each.sources})))
        slowest = min(direct, key=lambda link: link.bandwidth)
        remote = slowest._replace(latency=slowest.latency * hops)
        return self.replace(remote=remote, links={}, shared=(), card=min(limits))

    def network(self, *, cores: bool = False) -> Network:
        """As a directed graph. With `cores`, a core's rate stands in where nothing else limits."""
        if cores not in self._networks:
            from plait.topology.network import network_of

            self._networks[cores] = network_of(self, cores=cores)
        return self._networks[cores]

    @cached_property
    def ways(self) -> Ways:
        """The ways through `network`."""
        from plait.topology.ways import Ways  # SciPy is slow to import

        return Ways(self.network())

    def core_rate(self, is_local: bool) -> float:
        """The bytes a second of long messages that a core sends."""
        processor = self.processor
        rate = processor.shm_rate if is_local and self.shared_memory else processor.tcp_rate
        return min(rate[-1][1] if isinstance(rate, tuple) else rate, 1e15)

    def link(self, source: int, target: int) -> Link | None:
        """The link from one rank to another, if they have one, or their usual way by switches."""
        if self.switches and source != target:
            reach = self.ways.reach(source)
            if reach.is_relayed[target]:
                return None
            return Link(reach.latencies[target], reach.bandwidths[target])
        usual = self.local if self.hosts[source] == self.hosts[target] else self.remote
        return self.links.get((source, target), usual)

    def route(self, source: int, target: int) -> tuple[int, ...]:
        """The ranks that a message passes, ends included: fewest hops, then the widest links."""
        if self.link(source, target) is not None:
            return source, target
        if source not in self._previous and self.switches:
            before = enumerate(self.ways.reach(source).previous)
            self._previous[source] = {node: other for node, other in before if other >= 0}
        elif source not in self._previous:
            self._previous[source] = self._router.previous_hops(source)
        previous, way = self._previous[source], [target]
        if target not in previous:
            raise UsageError(f"{self!r} has no way from rank {source} to rank {target}")
        while way[-1] != source:
            way.append(previous[way[-1]])
        return tuple(node for node in reversed(way) if node < self.size)

    def check_connected(self) -> None:
        if self.remote is None:
            routes.check_connected(self.hosts, self.links)

    @cached_property
    def members(self) -> list[list[int]]:
        """The ranks of each host."""
        members: list[list[int]] = [[] for _ in range(self.host_count)]
        for rank, host in enumerate(self.hosts):
            members[host].append(rank)
        return members

    @cached_property
    def _direct(self) -> dict[tuple[int, int], Link]:
        """The `links` between two ranks."""
        return {
            (source, target): link
            for (source, target), link in self.links.items()
            if isinstance(source, int) and isinstance(target, int)
        }

    @cached_property
    def _router(self) -> routes.Router:
        return routes.Router(self.hosts, self.members, self.local, self._direct)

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

    def _links_among(self, ranks: Sequence[int]) -> dict[tuple[Node, Node], Link]:
        """For a group's topology. A rank outside it that relays its messages becomes a switch."""
        names: dict[Node, Node] = {name: name for name in self.switches}
        names |= {rank: number for number, rank in enumerate(ranks)}
        for source, target in itertools.permutations(ranks, 2):
            if self.ways.reach(source).is_relayed[target]:
                for relay in self.route(source, target):
                    names.setdefault(relay, f"rank {relay} of {self.size}")
        links = {
            (names[source], names[target]): link
            for (source, target), link in self.links.items()
            if source in names and target in names
        }
        for relay in (r for r in range(self.size) if isinstance(names.get(r), str)):
            for mate in set(self.members[self.hosts[relay]]).intersection(names) - {relay}:
                links.setdefault((names[relay], names[mate]), self.local)
                links.setdefault((names[mate], names[relay]), self.local)
        return without_dead_ends(links)

    def _outruns_a_core(self) -> bool:
        hosts = self.hosts
        speeds = [(link.bandwidth, hosts[a] == hosts[b]) for (a, b), link in self._direct.items()]
        speeds += [(self.local.bandwidth, True), ((self.remote or ETHERNET).bandwidth, False)]
        speeds += ((each.bandwidth, True) for each in self.shared if len(each.sources) == 1)
        return any(self.core_rate(is_local) < speed < math.inf for speed, is_local in speeds)

    def _fields(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in _FIELDS}

    def _check(self) -> None:
        if not 1 <= self.size <= MAX_RANKS:
            raise UsageError(f"a topology has 1 to {MAX_RANKS} ranks, not {self.size}")
        if len(self.machines) != self.size:
            raise UsageError(f"machines has {len(self.machines)} entries for {self.size} ranks")
        if len(set(zip(self.hosts, self.machines, strict=True))) != self.host_count:
            raise UsageError("the ranks of a host must all be on one machine")
        checks.check_number("card", self.card, is_rate=True)
        if self.unit is not None:
            checks.check_number("unit", self.unit, is_rate=True)
        checks.check_number("card_burst", self.card_burst, is_rate=False)
        if not 0 <= self.card_contention <= 0.9:
            raise UsageError(f"card_contention must be from 0 to 0.9, not {self.card_contention}")
        checks.check_numbers("processor", self.processor)
        checks.check_numbers("local", self.local)
        if self.remote:
            checks.check_numbers("remote", self.remote)
        has_cards = self.card < math.inf or self.card_contention
        if self.switches and (self.remote or has_cards or self.shared):
            raise UsageError("with switches, describe remote, card and shared as links instead")
        for name in self.switches:
            checks.check_switch(name)
        for (source, target), link in self.links.items():
            checks.check_link(source, target, link, self.size)
        for each in self.shared:
            checks.check_shared(each, self.size)


def _node(end: Any) -> Node:
    try:
        return end if isinstance(end, str) else operator.index(end)
    except TypeError:
        raise UsageError(f"a link ends at a rank or at a switch's name, not at {end!r}") from None


def _in_order(node: Node) -> tuple[bool, Node]:
    return isinstance(node, str), node


def renumbered(labels: Iterable[object]) -> tuple[int, ...]:
    """Equal labels get equal numbers, from 0 in the order of their first places."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)
