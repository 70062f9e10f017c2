"""Schedules from and for the MSCCL and RCCL runtimes."""

from __future__ import annotations

from plait.errors import ScheduleError, UsageError
from plait.formats.format import Format
from plait.formats.msccl import exporter, importer, markup
from plait.formats.msccl.threadblocks import (
    MSCCL,
    RCCL,
    Document,
    Runtime,
    check_limits,
    collective_in,
    title_of,
)
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.dataflow import dataflow_of

_MAX_CHANNELS = 32


def read_schedule(text: str, stem: str) -> Schedule:
    return importer.schedule_of(markup.parse(text), stem)


def respell(text: str, runtime: Runtime, schedule: Schedule) -> bytes:
    """The same threadblocks in a runtime's dialect. `schedule` is what they were read as."""
    document = markup.parse(text)
    if runtime.collectives.get(document.collective) == "custom" and not collective_in(
        document.name
    ):
        title = title_of(schedule.collective, schedule.size, schedule.root)
        document = document._replace(name=f"{title}-{document.name}")
    return markup.render(document, runtime)


def write(schedule: Schedule, runtime: Runtime, instances: int, in_place: bool | None) -> bytes:
    """With `in_place` None: for both placements if the runtime can, or else for the usual one."""
    definition = schedule.definition
    if definition.name not in runtime.collectives:
        raise UsageError(f"{runtime.name} has no {definition.name}")
    if not 1 <= instances <= _MAX_CHANNELS:
        raise UsageError(f"{runtime.name} allows 1 to {_MAX_CHANNELS} instances, not {instances}")
    if in_place and not definition.has_in_place_form:
        raise UsageError(f"{definition.name} has no in-place form")
    serves_both = (
        in_place is None and runtime.serves_both_placements and definition.has_in_place_form
    )
    if in_place is None:
        in_place = definition.has_in_place_form and (serves_both or not definition.per_rank)
    flow = dataflow_of(schedule)

    def verified(staged: bool) -> Document:
        for channels in range(1, _MAX_CHANNELS // instances + 1):
            document = exporter.document_of(
                schedule,
                flow,
                in_place=in_place,
                staged=staged,
                channels=channels,
                instances=instances,
            )
            ends = (b for gpu in document.gpus for b in gpu.threadblocks if b.send != b.receive)
            if max((len(block.operations) for block in ends), default=0) <= runtime.steps:
                break
        document = document._replace(out_of_place=serves_both or not in_place)
        check_limits(document, runtime)
        if definition.name in COLLECTIVES:  # the XML of any other does not say what it is for
            importer.schedule_of(document, schedule.name)
        return document

    try:
        return markup.render(verified(staged=False), runtime)
    except ScheduleError:  # in place, waiting for the input's readers can close a cycle
        return markup.render(verified(staged=True), runtime)


RUNTIMES = {"msccl-xml": MSCCL, "rccl-xml": RCCL}
XML = Format("MSCCL's XML", matches=lambda text: text.lstrip()[:1] == "<", schedule=read_schedule)
FORMATS = (XML,)
