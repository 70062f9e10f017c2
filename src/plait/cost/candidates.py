"""What could run a collective on a topology: built-ins, laid rings, and the user's schedules."""

from collections.abc import Iterable

from plait import algorithms
from plait.algorithms import hierarchical
from plait.cost import rings
from plait.cost.candidate import BuiltIn, Candidate, multicasts
from plait.cost.tuning import Multicast
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.topology import Topology

_PERSONAL = ("alltoall", "gather", "scatter")  # each pair of ranks may have data of its own
_MAX_PEERS = 64


def candidates(
    collective: str,
    topology: Topology,
    root: int = 0,
    schedules: Iterable[Schedule] = (),
    multicast: Multicast | None = None,
) -> list[Candidate]:
    """In the order in which ties are settled. Of `schedules`, those that fit the call are taken."""
    size = topology.size
    flat = [each for each in _flat(collective) if topology.host_count >= each.traits.least_hosts]
    found: list[Candidate] = [BuiltIn(algorithm, size, root) for algorithm in flat]
    on_rings = [algorithm for algorithm in flat if algorithm.traits.follows_a_ring]
    if on_rings and size > 2 and (order := rings.fast_order(topology)):
        found += (BuiltIn(algorithm, size, root, order) for algorithm in on_rings)
    has_two_levels = 1 < topology.host_count < size and hierarchical.fits(topology.hosts)
    can_multicast = multicast is not None and multicast.window > 0
    for candidate in _by_host(collective, topology, root, multicast):
        if can_multicast if multicasts(candidate) else has_two_levels:
            found.append(candidate)
    call = collective, size, root
    return found + [laid(s, topology) for s in schedules if (s.collective, s.size, s.root) == call]


def laid(schedule: Schedule, topology: Topology) -> Schedule:
    """With its ranks mapped onto the topology, if it was written for links of its own."""
    if not schedule.wiring:
        return schedule
    from plait.cost.mapping import mapped  # few jobs need it, and it is slow to import

    return mapped(schedule, topology)


def _flat(collective: str) -> list[algorithms.Algorithm]:
    return [algorithms.find(collective, name) for name in algorithms.names(collective)]


def _by_host(
    collective: str, topology: Topology, root: int, multicast: Multicast | None
) -> list[BuiltIn]:
    found = []
    for name in algorithms.names(collective, by_host=True):
        algorithm = algorithms.find(collective, name)
        hosts = multicast.hosts if multicast and algorithm.traits.multicasts else topology.hosts
        found.append(BuiltIn(algorithm, topology.size, root, hosts=hosts))
    return found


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
        *(BuiltIn(algorithm, topology.size, root) for algorithm in _flat(collective)),
        *_by_host(collective, topology, root, multicast),
    ]
    for candidate in among:
        if candidate.name == name:
            return candidate
    valid = ", ".join(dict.fromkeys(candidate.name for candidate in among))
    raise UsageError(f"{collective} has no algorithm {name!r}; choose from {valid}")


def stores_partial_results(candidate: Candidate) -> bool:
    facts = candidate.algorithm if isinstance(candidate, BuiltIn) else candidate.proof
    return candidate.definition.reduces and not facts.rounds_once


def growth_of(candidate: Candidate, *, widens: bool) -> int:
    """The factor by which its messages grow if float16's partial results travel as float32."""
    return 2 if widens and stores_partial_results(candidate) else 1


def objection(candidate: Candidate, *, must_round_once: bool) -> str:
    """Why plait does not choose it whatever its price, if there is a reason."""
    if isinstance(candidate, Schedule) and not candidate.proof.identical_bits:
        return "its ranks may get different bits, so it runs only when it is named"
    if must_round_once and candidate.definition.reduces:
        return "it would round half precision more than once" * stores_partial_results(candidate)
    if isinstance(candidate, BuiltIn) and candidate.algorithm.traits.streams == "from all":
        to_leaders = multicasts(candidate) and candidate.collective == "broadcast"
        ends = max(candidate.hosts) + 1 if to_leaders else candidate.size
        if ends > _MAX_PEERS and candidate.collective not in _PERSONAL:
            return f"a rank would need connections and buffers for {ends - 1} peers"
    return ""
