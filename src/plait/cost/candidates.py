"""What could run a collective on a topology: built-ins, laid rings, and the user's schedules."""

from collections.abc import Iterable
from typing import NamedTuple

from plait import algorithms
from plait.algorithms import Algorithm, two_level
from plait.cost import rings
from plait.cost.tuning import Multicast
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.agreement import with_agreement
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.steps import Program
from plait.topology import Topology

_LAID = {"allreduce": "ring", "allgather": "ring", "reduce_scatter": "ring"} | dict.fromkeys(
    ("broadcast", "reduce"), "chain"
)
_TALK_TO_ALL = ("direct", "direct2", "apart", "multicast")
_PERSONAL = ("alltoall", "gather", "scatter")  # each pair of ranks may have data of its own
_MAX_PEERS = 64


class BuiltIn(NamedTuple):
    """A built-in algorithm for one group. With `order`, it runs along those ranks."""

    algorithm: Algorithm
    size: int
    root: int
    order: tuple[int, ...] | None = None
    hosts: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"laid_{self.algorithm.name}" if self.order else self.algorithm.name

    @property
    def collective(self) -> str:
        return self.algorithm.collective

    @property
    def definition(self) -> Collective:
        return collective_named(self.collective)

    @property
    def width(self) -> int:
        return self.algorithm.width(self.size)

    def runnable(self, rank: int) -> Program:
        if self.order is None:
            return self.algorithm.program(rank, self.size, self.root, hosts=self.hosts)
        place, root = self.order.index(rank), self.order.index(self.root)
        bare = self.algorithm.program(place, self.size, root, bare=True)
        program = rings.relabelled(bare, self.order)
        return with_agreement(program) if self.algorithm.needs_agreement else program

    def schedule(self) -> Schedule:
        programs = map(self.runnable, range(self.size))
        return Schedule(self.name, self.collective, programs, self.root)


Candidate = BuiltIn | Schedule


def candidates(
    collective: str,
    topology: Topology,
    root: int = 0,
    schedules: Iterable[Schedule] = (),
    multicast: Multicast | None = None,
) -> list[Candidate]:
    """In the order in which ties are settled. Of `schedules`, those that fit the call are taken."""
    size = topology.size
    found: list[Candidate] = [
        BuiltIn(algorithms.find(collective, name), size, root)
        for name in algorithms.names(collective)
    ]
    if collective in _LAID and size > 2 and (order := rings.fast_order(topology)):
        found.append(BuiltIn(algorithms.find(collective, _LAID[collective]), size, root, order))
    has_two_levels = 1 < topology.host_count < size and two_level.fits(topology.hosts)
    can_multicast = multicast is not None and multicast.window > 0
    for candidate in _by_host(collective, topology, root, multicast):
        if can_multicast if candidate.name == "multicast" else has_two_levels:
            found.append(candidate)
    call = collective, size, root
    return found + [laid(s, topology) for s in schedules if (s.collective, s.size, s.root) == call]


def laid(schedule: Schedule, topology: Topology) -> Schedule:
    """With its ranks mapped onto the topology, if it was written for links of its own."""
    if not schedule.wiring:
        return schedule
    from plait.cost.mapping import mapped  # it prices candidates, and so imports this

    return mapped(schedule, topology)


def _by_host(
    collective: str, topology: Topology, root: int, multicast: Multicast | None
) -> list[BuiltIn]:
    return [
        BuiltIn(
            algorithms.find(collective, name),
            topology.size,
            root,
            hosts=multicast.hosts if multicast and name == "multicast" else topology.hosts,
        )
        for name in algorithms.names(collective, by_host=True)
    ]


def named(
    name: str,
    collective: str,
    topology: Topology,
    root: int = 0,
    schedules: Iterable[Schedule] = (),
    multicast: Multicast | None = None,
) -> Candidate:
    """A candidate, or a built-in that is none because it could gain nothing here."""
    among = [
        *candidates(collective, topology, root, schedules),
        *_by_host(collective, topology, root, multicast),
    ]
    for candidate in among:
        if candidate.name == name:
            return candidate
    valid = ", ".join(dict.fromkeys(candidate.name for candidate in among))
    raise UsageError(f"{collective} has no algorithm {name!r}; choose from {valid}")


def multicasts(candidate: Candidate) -> bool:
    return isinstance(candidate, BuiltIn) and candidate.name == "multicast"


def objection(candidate: Candidate, *, must_round_once: bool) -> str:
    """Why plait does not choose it whatever its price, if there is a reason."""
    facts = candidate.algorithm if isinstance(candidate, BuiltIn) else candidate.proof
    if isinstance(candidate, Schedule) and not candidate.proof.identical_bits:
        return "its ranks may get different bits, so it runs only when it is named"
    if must_round_once and candidate.definition.reduces:
        return "" if facts.rounds_once else "it would round half precision more than once"
    if isinstance(candidate, BuiltIn) and candidate.name in _TALK_TO_ALL:
        to_leaders = multicasts(candidate) and candidate.collective == "broadcast"
        ends = max(candidate.hosts) + 1 if to_leaders else candidate.size
        if ends > _MAX_PEERS and candidate.collective not in _PERSONAL:
            return f"a rank would need connections and buffers for {ends - 1} peers"
    return ""
