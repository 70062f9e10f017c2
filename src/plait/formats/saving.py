"""Writes a schedule in any format. A file that cannot be written leaves the old one as it was."""

from __future__ import annotations

from plait.errors import UsageError
from plait.formats import files, limits, registry
from plait.formats.loading import load_schedule
from plait.formats.msccl import runtimes
from plait.schedule import Schedule
from plait.schedule.adasum import Adasum
from plait.schedule.collectives import Collective

TARGETS = (*registry.WRITERS, *runtimes.RUNTIMES)


def check_target(to: str, instances: int = 1, in_place: bool | None = None) -> None:
    if to not in TARGETS:
        raise UsageError(f"unknown format {to!r}; choose from {', '.join(TARGETS)}")
    if to in registry.WRITERS and (instances, in_place) != (1, None):
        raise UsageError(f"instances and placement apply to {' and '.join(runtimes.RUNTIMES)} only")


def check_call(to: str, collective: Collective, size: int, same_root: bool) -> None:
    """Refuse before a search what could not be written after it."""
    if to in runtimes.RUNTIMES:
        runtimes.dialect_for(collective, size, runtimes.RUNTIMES[to], same_root)


def save_schedule(
    schedule: Schedule,
    path: files.FilePath,
    *,
    to: str = "plait",
    instances: int = 1,
    in_place: bool | None = None,
    same_root: bool = False,
) -> None:
    """Verify a schedule, and write it as plait, msccl-json, msccl-xml or rccl-xml.

    XML runs as `instances` copies side by side, and serves calls that are `in_place` or not.
    `same_root` promises that the job's calls all have the schedule's root: no runtime checks it.
    Raises `UsageError`, naming the limit, if the format or its runtime cannot hold the schedule.

    By default msccl-xml serves calls in place for allreduce, reduce, broadcast and scan, and
    otherwise not. Scan and the rooted collectives are "custom" there, which only
    `ncclCustomCollective` runs, with the whole vector as its count. With `same_root`, broadcast and
    reduce take MSCCL's own calls.
    """
    check_target(to, instances, in_place)
    if isinstance(schedule.definition, Adasum):
        raise UsageError("no format has Adasum's steps")
    _ = schedule.proof
    if to in registry.WRITERS:
        files.write(path, registry.WRITERS[to](schedule))
    else:
        files.write(
            path, runtimes.write(schedule, runtimes.RUNTIMES[to], instances, in_place, same_root)
        )


def convert(
    source: files.FilePath,
    path: files.FilePath,
    *,
    to: str,
    instances: int = 1,
    in_place: bool | None = None,
    same_root: bool = False,
) -> Schedule:
    """As `save_schedule`, but XML keeps its own threadblocks where nothing asks for new ones."""
    check_target(to, instances, in_place)
    schedule, text = load_schedule(source), files.read(source)
    is_xml = registry.format_of(text) is runtimes.XML
    if is_xml and to in runtimes.RUNTIMES and (instances, in_place) == (1, None):
        with files.blaming(source), limits.work_for(text):
            content = runtimes.respell(text, runtimes.RUNTIMES[to], schedule, same_root)
        files.write(path, content)
    else:
        save_schedule(
            schedule, path, to=to, instances=instances, in_place=in_place, same_root=same_root
        )
    return schedule
