"""A timetable as it stands in plait's schedule file."""

from __future__ import annotations

from itertools import starmap
from typing import Annotated

from msgspec import Meta, Struct, field

from plait.errors import UsageError
from plait.formats.limits import MAX_CHUNKS
from plait.schedule.collectives import Collective
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology.widths import MAX_RANKS, Pair, Switch, Widths


def widths_by_pair(links: list[tuple[int, int, int]]) -> dict[Pair, int]:
    widths: dict[Pair, int] = {}
    for source, target, width in links:
        if (source, target) in widths:
            raise UsageError(f"link {source}→{target} is given twice")
        widths[source, target] = width
    return widths


class _Switch(Struct, forbid_unknown_fields=True):
    name: str
    sources: list[int] = field(name="from")
    targets: list[int] = field(name="to")
    width: int


class _Step(Struct, forbid_unknown_fields=True):
    rounds: Annotated[int, Meta(ge=1, le=MAX_CHUNKS)]
    sends: list[tuple[int, int, int]]


class SavedTimetable(Struct, forbid_unknown_fields=True, kw_only=True):
    topology: str = "custom"
    ranks: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    links: list[tuple[int, int, Annotated[int, Meta(ge=1, le=MAX_CHUNKS)]]]
    switches: Annotated[list[_Switch], Meta(max_length=4 * MAX_RANKS)] = []
    steps: list[_Step]

    @classmethod
    def of(cls, timetable: Timetable) -> SavedTimetable:
        widths = timetable.widths
        return cls(
            topology=widths.name,
            ranks=widths.size,
            links=[(*pair, width) for pair, width in widths.links.items()],
            switches=[_Switch(name, sorted(a), sorted(b), w) for name, a, b, w in widths.switches],
            steps=[_Step(step.rounds, list(step.sends)) for step in timetable.steps],
        )

    def timetable(self, collective: Collective, root: int, chunks: int) -> Timetable:
        links = widths_by_pair(self.links)
        switches = (
            Switch(s.name, frozenset(s.sources), frozenset(s.targets), s.width)
            for s in self.switches
        )
        steps = tuple(Beat(step.rounds, tuple(starmap(Send, step.sends))) for step in self.steps)
        widths = Widths(self.ranks, links, switches, name=self.topology)
        return Timetable(collective, root * collective.rooted, chunks, steps, widths)
