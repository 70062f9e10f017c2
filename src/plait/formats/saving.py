"""Writes a schedule in any format. A file that cannot be written leaves the old one as it was."""

from __future__ import annotations

from plait.errors import UsageError
from plait.formats import files, registry
from plait.formats.loading import load_schedule
from plait.formats.msccl import runtimes
from plait.schedule import Schedule
from plait.schedule.adasum import Adasum

TARGETS = (*registry.WRITERS, *runtimes.RUNTIMES)


def check_target(to: str, instances: int = 1, in_place: bool | None = None) -> None:
    if to not in TARGETS:
        raise UsageError(f"unknown format {to!r}; choose from {', '.join(TARGETS)}")
    if to in registry.WRITERS and (instances, in_place) != (1, None):
        raise UsageError(f"instances and placement apply to {' and '.join(runtimes.RUNTIMES)} only")


def save_schedule(
    schedule: Schedule,
    path: files.FilePath,
    *,
    to: str = "plait",
    instances: int = 1,
    in_place: bool | None = None,
) -> None:
    """Verify a schedule, and write it as plait, msccl-json, msccl-xml or rccl-xml.

    XML runs as `instances` copies side by side, and serves calls that are `in_place` or not.
    Raises `UsageError`, naming the limit, if the format or its runtime cannot hold the schedule.
    """
    check_target(to, instances, in_place)
    if isinstance(schedule.definition, Adasum):
        raise UsageError("no format has Adasum's steps")
    _ = schedule.proof
    if to in registry.WRITERS:
        files.write(path, registry.WRITERS[to](schedule))
    else:
        files.write(path, runtimes.write(schedule, runtimes.RUNTIMES[to], instances, in_place))


def convert(
    source: files.FilePath,
    path: files.FilePath,
    *,
    to: str,
    instances: int = 1,
    in_place: bool | None = None,
) -> Schedule:
    """As `save_schedule`, but XML keeps its own threadblocks where nothing asks for new ones."""
    check_target(to, instances, in_place)
    schedule, text = load_schedule(source), files.read(source)
    is_xml = registry.format_of(text) is runtimes.XML
    if is_xml and to in runtimes.RUNTIMES and (instances, in_place) == (1, None):
        files.write(path, runtimes.respell(text, runtimes.RUNTIMES[to], schedule))
    else:
        save_schedule(schedule, path, to=to, instances=instances, in_place=in_place)
    return schedule
