"""What could run a collective on a topology: built-ins, laid rings, and the user's schedules."""

from collections.abc import Iterable
from typing import NamedTuple

from plait import algorithms
from plait.algorithms import Algorithm
from plait.cost import rings
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.agreement import with_agreement
from plait.schedule.collectives import collective_named
from plait.schedule.steps import Program
from plait.topology import Topology

_LAID = {"allreduce": "ring", "allgather": "ring", "reduce_scatter": "ring"} | dict.fromkeys(
    ("broadcast", "reduce"), "chain"
)
_TALK_TO_ALL = ("direct", "direct2", "apart")
_PERSONAL = ("alltoall", "gather", "scatter")  # each pair of ranks may have data of its own
_MAX_PEERS = 64


class BuiltIn(NamedTuple):
    """A built-in algorithm for one group. With `order`, it runs along those ranks."""

    algorithm: Algorithm
    size: int
    root: int
    order: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        return f"laid_{self.algorithm.name}" if self.order else self.algorithm.name

    @property
    def collective(self) -> str:
        return self.algorithm.collective

    @property
    def width(self) -> int:
        return self.algorithm.width(self.size)

    def runnable(self, rank: int) -> Program:
        if self.order is None:
            return self.algorithm.program(rank, self.size, self.root)
        place, root = self.order.index(rank), self.order.index(self.root)
        bare = self.algorithm.program(place, self.size, root, bare=True)
        program = rings.relabelled(bare, self.order)
        return with_agreement(program) if self.algorithm.needs_agreement else program

    def schedule(self) -> Schedule:
        programs = map(self.runnable, range(self.size))
        return Schedule(self.name, self.collective, programs, self.root)


Candidate = BuiltIn | Schedule


def candidates(
    collective: str, topology: Topology, root: int = 0, schedules: Iterable[Schedule] = ()
) -> list[Candidate]:
    """In the order in which ties are settled. Of `schedules`, those that fit the call are taken."""
    size = topology.size
    found: list[Candidate] = [
        BuiltIn(algorithms.find(collective, name), size, root)
        for name in algorithms.names(collective)
    ]
    if collective in _LAID and size > 2 and (order := rings.fast_order(topology)):
        found.append(BuiltIn(algorithms.find(collective, _LAID[collective]), size, root, order))
    return found + [
        s for s in schedules if (s.collective, s.size, s.root) == (collective, size, root)
    ]


def named(name: str, among: list[Candidate]) -> Candidate:
    for candidate in among:
        if candidate.name == name:
            return candidate
    valid = ", ".join(candidate.name for candidate in among)
    raise UsageError(f"{among[0].collective} has no algorithm {name!r}; choose from {valid}")


def objection(candidate: Candidate, *, must_round_once: bool) -> str:
    """Why plait does not choose it whatever its price, if there is a reason."""
    facts = candidate.algorithm if isinstance(candidate, BuiltIn) else candidate.proof
    if isinstance(candidate, Schedule) and not candidate.proof.identical_bits:
        return "its ranks may get different bits, so it runs only when it is named"
    if must_round_once and collective_named(candidate.collective).reduces:
        return "" if facts.rounds_once else "it would round half precision more than once"
    talks_to_all = isinstance(candidate, BuiltIn) and candidate.name in _TALK_TO_ALL
    if talks_to_all and candidate.size > _MAX_PEERS and candidate.collective not in _PERSONAL:
        return f"a rank would need connections and buffers for {candidate.size - 1} peers"
    return ""
