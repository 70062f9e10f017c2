"""One way to run a collective: a built-in algorithm for one group, or a schedule."""

from typing import NamedTuple

from plait.algorithms.algorithm import PLAIN, Algorithm, Traits
from plait.schedule import Schedule
from plait.schedule.agreement import with_agreement
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.pipeline import Pipeline
from plait.schedule.relabelling import relabelled
from plait.schedule.steps import Program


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
        program = relabelled(bare, self.order)
        return with_agreement(program) if self.algorithm.needs_agreement else program

    def schedule(self) -> Schedule:
        programs = map(self.runnable, range(self.size))
        return Schedule(self.name, self.collective, programs, self.root)


Candidate = BuiltIn | Schedule


def traits_of(candidate: Candidate) -> Traits:
    return candidate.algorithm.traits if isinstance(candidate, BuiltIn) else PLAIN


def pipeline_of(candidate: Candidate) -> Pipeline | None:
    if isinstance(candidate, BuiltIn):
        return candidate.algorithm.pipeline(candidate.size)
    return candidate.proof.pipeline


def multicasts(candidate: Candidate) -> bool:
    return traits_of(candidate).multicasts
