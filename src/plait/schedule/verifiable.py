"""What the verifier asks of a schedule."""

from __future__ import annotations

from typing import Protocol

from plait.schedule.collectives import Collective
from plait.schedule.steps import Buffer, Chunk, Program
from plait.schedule.timetable import Timetable


class Verifiable(Protocol):
    definition: Collective
    programs: tuple[Program, ...]
    size: int
    root: int
    timetable: Timetable | None

    def held(self, buffer: Buffer, rank: int) -> list[Chunk]: ...
