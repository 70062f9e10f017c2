"""Schedules from and for the MSCCL and RCCL runtimes."""

from __future__ import annotations

from collections import Counter

from plait.errors import ScheduleError, UsageError
from plait.formats import nvidia_smi
from plait.formats.format import Format
from plait.formats.msccl import exporter, importer, markup
from plait.formats.msccl.fitting import fitted
from plait.formats.msccl.hazards import hazard_in
from plait.formats.msccl.threadblocks import (
    MAX_CHANNELS,
    MAX_ELEMENTS,
    MSCCL,
    RCCL,
    Document,
    Runtime,
    check_limits,
    collective_in,
    title_of,
)
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES, Collective
from plait.schedule.dataflow import Dataflow, dataflow_of
from plait.utils import logs


def read_schedule(text: str, stem: str) -> Schedule:
    return importer.schedule_of(markup.parse(text), stem)


def dialect_for(collective: Collective, size: int, runtime: Runtime, same_root: bool) -> Runtime:
    """A runtime picks a file whatever the call's root, so a rooted one must not be picked."""
    name = collective.name
    if name not in runtime.collectives:
        raise UsageError(f"{runtime.name} has no {name}")
    if same_root or size == 1 or not collective.rooted:
        return runtime
    if "custom" not in runtime.collectives:
        raise UsageError(
            f"{runtime.name} would run this file for a {name} with any root, and so give wrong "
            "results. If the job uses no other root, say so with --same-root (same_root=True)"
        )
    return runtime._replace(collectives=runtime.collectives | {name: "custom"})


def respell(text: str, runtime: Runtime, schedule: Schedule, same_root: bool) -> bytes:
    """The same threadblocks, if the runtime can run them. `schedule` is what they were read as."""
    dialect = dialect_for(schedule.definition, schedule.size, runtime, same_root)
    document = markup.parse(text)
    is_custom = dialect.collectives[document.collective] == "custom"
    if is_custom and collective_in(document.name) != document.collective:
        title = title_of(schedule.collective, schedule.size, schedule.root)
        document = document._replace(name=f"{title}-{document.name}")
    if not _has_in_place_form(schedule.definition, dialect):
        if not document.out_of_place:
            raise UsageError(
                f"{runtime.name} has no {document.collective} in place; pass --out-of-place"
            )
        document = document._replace(in_place=False)
    kept = fitted(document, dialect)
    check_limits(kept, dialect)
    if hazard := hazard_in(document, kept.most_bytes or 0):
        cause = f"{runtime.name} cannot be given the file's threadblocks: {hazard}"
        try:
            anew = _document(schedule, dialect, 1, document.in_place, document.out_of_place)
        except UsageError as error:
            raise UsageError(f"{cause}. New ones do not fit: {error}") from None
        logs.warn(f"{cause}. plait writes new ones")
        kept = fitted(document._replace(gpus=anew.gpus, length=anew.length), dialect)
    return _rendered(kept, runtime, dialect)


def write(
    schedule: Schedule, runtime: Runtime, instances: int, in_place: bool | None, same_root: bool
) -> bytes:
    """With `in_place` None: for both placements if the runtime can, or else for the usual one."""
    dialect = dialect_for(schedule.definition, schedule.size, runtime, same_root)
    return _rendered(_placed(schedule, dialect, instances, in_place), runtime, dialect)


def can_load(runtime: Runtime, schedule: Schedule, *, same_root: bool) -> bool:
    """Whether the schedule's file would be within the runtime's limits."""
    try:
        _placed(schedule, dialect_for(schedule.definition, schedule.size, runtime, same_root))
    except UsageError:
        return False
    return True


def _placed(
    schedule: Schedule, runtime: Runtime, instances: int = 1, in_place: bool | None = None
) -> Document:
    definition = schedule.definition
    if not 1 <= instances <= MAX_CHANNELS:
        raise UsageError(f"{runtime.name} allows 1 to {MAX_CHANNELS} instances, not {instances}")
    can_share = _has_in_place_form(definition, runtime)
    if in_place and not can_share:
        raise UsageError(f"{definition.name} has no in-place form in {runtime.name}")
    serves_both = in_place is None and runtime.serves_both_placements
    if in_place is None:
        in_place = can_share and (serves_both or not definition.per_rank)
    document = _document(schedule, runtime, instances, in_place, serves_both or not in_place)
    return fitted(document, runtime)


def _has_in_place_form(collective: Collective, runtime: Runtime) -> bool:
    """A custom call is in place if both buffers start together, and a rank's share does not."""
    is_custom = runtime.collectives[collective.name] == "custom"
    return collective.has_in_place_form and not (is_custom and collective.per_rank)


def _rendered(document: Document, runtime: Runtime, dialect: Runtime) -> bytes:
    content = markup.render(document, dialect)
    name = document.collective
    if dialect.collectives[name] != runtime.collectives[name]:
        logs.warn(
            f"{runtime.name} would run a {name}'s file with any root, so this one is for "
            "ncclCustomCollective. If the job uses no other root, pass --same-root (same_root=True)"
        )
    return content


def _document(
    schedule: Schedule, runtime: Runtime, instances: int, in_place: bool, out_of_place: bool
) -> Document:
    flow = dataflow_of(schedule)
    channels = _channels(flow, runtime, instances)

    def verified(staged: bool) -> Document:
        for count in channels:
            document = exporter.document_of(
                schedule,
                flow,
                in_place=in_place,
                staged=staged,
                channels=count,
                instances=instances,
            )
            ends = (b for gpu in document.gpus for b in gpu.threadblocks if b.send != b.receive)
            if max((len(block.operations) for block in ends), default=0) <= runtime.steps:
                break
        document = document._replace(out_of_place=out_of_place)
        check_limits(document, runtime)
        if schedule.collective in COLLECTIVES:  # the XML of any other does not say what it is for
            importer.schedule_of(document, schedule.name)
        return document

    try:
        return verified(staged=False)
    except ScheduleError:  # in place, waiting for the input's readers can close a cycle
        return verified(staged=True)


def _channels(flow: Dataflow, runtime: Runtime, instances: int) -> range:
    """The counts that are worth trying. It refuses at once what has too many steps for any."""
    pairs = Counter((node.operands[0].rank, node.rank) for node in flow.nodes if node.is_arrival)
    ends: Counter[int] = Counter()
    for (source, target), messages in pairs.items():
        ends.update({source: messages, target: messages})
    for rank, output in enumerate(flow.outputs):
        if (steps := max(ends[rank], len(output)) * instances) > MAX_ELEMENTS:
            limit = f"{runtime.name} allows {MAX_ELEMENTS} XML elements a rank"
            raise UsageError(f"{limit}, and rank {rank} needs {steps} or more")
    most = MAX_CHANNELS // instances
    return range(min(-(-max(pairs.values(), default=1) // runtime.steps), most), most + 1)


def _is_xml(text: str) -> bool:
    """A table of nvidia-smi, pasted from a web page, may begin with a tag too."""
    return text.lstrip()[:1] == "<" and ("<algo" in text or not nvidia_smi.is_table(text))


RUNTIMES = {"msccl-xml": MSCCL, "rccl-xml": RCCL}
XML = Format("MSCCL's XML", matches=_is_xml, schedule=read_schedule)
FORMATS = (XML,)
