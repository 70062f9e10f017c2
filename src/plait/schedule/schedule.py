"""The programs of all ranks for one collective."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from plait.errors import ScheduleError, UsageError
from plait.schedule.agreement import with_agreement
from plait.schedule.builder import Builder
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.spans import count_chunks
from plait.schedule.steps import Buffer, Chunk, Program, Repeat

if TYPE_CHECKING:
    from plait.schedule.timetable import Timetable
    from plait.schedule.verifier import Proof


class Schedule:
    """A program for each rank. It is verified before it first runs, and must not be changed."""

    timetable: Timetable | None = None
    """The synchronous steps that the programs were made from."""
    wiring: dict[tuple[int, int], int] | None = None
    """The widths of the links that it was written for. plait lays these on the real ones."""
    places: tuple[int, ...] | None = None
    """Where plait has done so, the place of each of the original's ranks."""
    byte_range: tuple[int, int] | None = None
    """The sizes at which MSCCL would use its file. It has no say in plait's choice."""

    def __init__(
        self, name: str, collective: str | Collective, programs: Iterable[Program], root: int = 0
    ) -> None:
        self.name = name
        self.definition = definition = collective_named(collective)
        self.collective = definition.name
        self.programs = tuple(programs)
        self.size = len(self.programs)
        definition.check_group(self.size, root)
        self.root = root if definition.rooted else 0

    @classmethod
    def build(
        cls,
        function: Callable[[Builder], object],
        collective: str | Collective,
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

    @classmethod
    def of(cls, timetable: Timetable, name: str) -> Schedule:
        from plait.schedule.lowering import programs_of

        schedule = cls(name, timetable.collective, programs_of(timetable), timetable.root)
        used = {pair for step in timetable.steps for pair in step.pairs()}
        schedule.timetable = timetable
        schedule.wiring = {pair: w for pair, w in timetable.widths.links.items() if pair in used}
        return schedule

    def unmapped(self, name: str | None = None) -> Schedule:
        """The same programs, to run with their ranks as numbered, whatever the topology."""
        return Schedule(name or self.name, self.definition, self.programs, self.root)

    def held(self, buffer: Buffer, rank: int) -> list[Chunk]:
        """The chunks of a rank's input or output."""
        blocks = self.definition.held(buffer, rank, self.size, self.root)
        return [Chunk(buffer, number) for number in range(blocks * self.programs[0].chunks)]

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

        content = json.dumps([repr(self.definition), self.root, self.programs], default=int)
        return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest(), "little")

    def runnable(self, rank: int) -> Program:
        """A rank's verified program, with the agreement lane if the schedule needs it."""
        if not 0 <= rank < self.size:
            raise UsageError(f"{self!r} has no rank {rank}")
        program = self.programs[rank]
        return program if self.proof.agrees else with_agreement(program)
