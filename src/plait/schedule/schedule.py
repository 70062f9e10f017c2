"""The programs of all ranks for one collective."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from plait.errors import ScheduleError, UsageError
from plait.schedule.agreement import with_agreement
from plait.schedule.builder import Builder
from plait.schedule.collectives import collective_named
from plait.schedule.spans import count_chunks
from plait.schedule.steps import Program, Repeat

if TYPE_CHECKING:
    from plait.schedule.verifier import Proof


class Schedule:
    """A program for each rank. It is verified before it first runs, and must not be changed."""

    def __init__(
        self, name: str, collective: str, programs: Iterable[Program], root: int = 0
    ) -> None:
        self.name = name
        self.collective = collective
        self.programs = tuple(programs)
        self.size = len(self.programs)
        definition = collective_named(collective)
        definition.check_group(self.size, root)
        self.root = root if definition.rooted else 0

    @classmethod
    def build(
        cls,
        function: Callable[[Builder], object],
        collective: str,
        size: int,
        root: int = 0,
        *,
        name: str | None = None,
    ) -> Schedule:
        """Call ``function`` once for each rank. The schedule takes its name unless given one."""
        collective_named(collective).check_group(size, root)
        programs = []
        for rank in range(size):
            builder = Builder(collective, rank, size, root)
            try:
                function(builder)
                programs.append(builder.program())
            except ScheduleError as error:
                raise ScheduleError(f"rank {rank}: {error}") from error
        return cls(name or str(getattr(function, "__name__", "custom")), collective, programs, root)

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}: {self.collective} on {self.size} ranks>"

    @cached_property
    def proof(self) -> Proof:
        """What the verifier proved. Raises `ScheduleError` if the schedule is wrong."""
        from plait.schedule.verifier import verify

        return verify(self)

    @cached_property
    def width(self) -> int:
        """The most chunks in any step of any rank, and at least 1."""
        counts = {
            count_chunks(step.like)
            for program in self.programs
            for phase in program.phases
            for lane in phase
            for item in lane
            for step in (item.steps if isinstance(item, Repeat) else (item,))
        }
        return max(counts | {1})

    @cached_property
    def digest(self) -> int:
        """A 64-bit hash of everything but the name, equal in every process."""
        import hashlib
        import json

        content = json.dumps([self.collective, self.root, self.programs], default=int)
        return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest(), "little")

    def runnable(self, rank: int) -> Program:
        """A rank's verified program, with the agreement lane if the schedule needs it."""
        if not 0 <= rank < self.size:
            raise UsageError(f"{self!r} has no rank {rank}")
        program = self.programs[rank]
        return program if self.proof.agrees else with_agreement(program)
