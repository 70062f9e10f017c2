"""plait's schedule file: the programs of all ranks, step by step. docs/files.md describes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from plait import algorithms
from plait.errors import UsageError
from plait.formats import files
from plait.schedule import Schedule
from plait.schedule.collectives import collective_named
from plait.schedule.spans import count_chunks
from plait.schedule.steps import Buffer, Chunks, Peer, Position, Program, Repeat, Run, Step

_FORMAT = "plait-schedule"
_MAX_RANKS = 4096
# The verifier follows every chunk, so this bounds its time and its memory.
_MAX_CHUNKS = 1 << 22

_Number = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]


class _Run(Struct, array_like=True, forbid_unknown_fields=True):
    buffer: Literal["input", "output", "scratch"]
    first: _Number
    length: Annotated[int, Meta(ge=1, le=_MAX_CHUNKS)] = 1
    move: _Number = 0


class _Peer(Struct, forbid_unknown_fields=True, omit_defaults=True):
    rank: _Number
    channel: _Number = 0
    move: _Number = 0


class _Step(Struct, forbid_unknown_fields=True, omit_defaults=True):
    sources: list[list[_Run] | _Peer] = []
    into: list[_Run] = []
    to: list[_Peer] = []
    like: list[_Run] = []
    after: list[tuple[_Number, _Number]] = []


class _Item(_Step):
    """A step, or else `steps` that run `repeat` times."""

    repeat: Annotated[int, Meta(ge=1)] | None = None
    steps: list[_Step] = []


class _Program(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    scratch: Annotated[int, Meta(ge=0, le=_MAX_CHUNKS)] = 0
    phases: list[list[list[_Item]]]


class _File(Struct, forbid_unknown_fields=True, kw_only=True):
    format: str
    version: int
    collective: str
    root: int = 0
    chunks: Annotated[int, Meta(ge=1, le=_MAX_CHUNKS)] = 1
    programs: Annotated[list[_Program], Meta(min_length=1, max_length=_MAX_RANKS)]


def load_schedule(path: files.FilePath) -> Schedule:
    """Read and verify a schedule, which takes the file's stem as its name.

    Raises `UsageError` if the file cannot be read, and `ScheduleError` if the schedule is wrong.
    """
    with files.blaming(path):
        file = files.decode(files.read(path), _FORMAT, _File)
        collective, size = collective_named(file.collective), len(file.programs)
        inputs = collective.blocks(Buffer.INPUT, size) * file.chunks
        outputs = collective.blocks(Buffer.OUTPUT, size) * file.chunks
        programs = [
            Program(
                rank,
                size,
                file.chunks,
                (inputs, outputs, program.scratch),
                tuple(tuple(tuple(map(_item, lane)) for lane in phase) for phase in program.phases),
            )
            for rank, program in enumerate(file.programs)
        ]
        if (chunks := sum(map(_chunks_handled, programs))) > _MAX_CHUNKS:
            raise UsageError(f"it handles {chunks:,} chunks, and the limit is {_MAX_CHUNKS:,}")
        schedule = Schedule(Path(path).stem, file.collective, programs, file.root)
        _ = schedule.proof
    return schedule


def load_schedules(paths: Iterable[files.FilePath]) -> tuple[Schedule, ...]:
    """Those of each file, and of each folder's .json files, by name."""
    found: dict[Path, Schedule] = {}
    for path in map(Path, filter(None, paths)):
        inside = [file for file in sorted(path.glob("*.json")) if not file.name.startswith(".")]
        if path.is_dir() and not inside:
            raise UsageError(f"{path}: the folder has no .json file")
        found |= {file.resolve(): load_schedule(file) for file in inside or [path]}
    calls = Counter((s.name, s.collective, s.size, s.root) for s in found.values())
    for (name, collective, _, _), count in calls.items():
        built_in = algorithms.names(collective) + algorithms.names(collective, by_host=True)
        if count > 1 or name.removeprefix("laid_") in built_in:
            raise UsageError(f"another {collective} algorithm is named {name!r}; rename the file")
    return tuple(found.values())


def save_schedule(schedule: Schedule, path: files.FilePath) -> None:
    """Verify a schedule, and write a file that `load_schedule` reads."""
    _ = schedule.proof
    programs = [
        _Program(
            scratch=program.lengths[Buffer.SCRATCH],
            phases=[[list(map(_saved_item, lane)) for lane in phase] for phase in program.phases],
        )
        for program in schedule.programs
    ]
    file = _File(
        format=_FORMAT,
        version=files.VERSION,
        collective=schedule.collective,
        root=schedule.root,
        chunks=schedule.programs[0].chunks,
        programs=programs,
    )
    files.write(path, file)


def _chunks_handled(program: Program) -> int:
    items = (item for phase in program.phases for lane in phase for item in lane)
    repeats = (item if isinstance(item, Repeat) else Repeat(1, (item,)) for item in items)
    return sum(program.lengths) + sum(
        times * max(count_chunks(step.like), 1) * max(len(step.sources) + len(step.to), 1)
        for times, steps in repeats
        for step in steps
    )


def _item(item: _Item) -> Step | Repeat:
    if item.repeat is None and not item.steps:
        return _step(item)
    if item.repeat is None or _step(item) != Step():
        raise UsageError("a repeat has the fields repeat and steps, and no others")
    return Repeat(item.repeat, tuple(map(_step, item.steps)))


def _step(step: _Step) -> Step:
    def chunks(runs: list[_Run]) -> Chunks:
        return tuple(Run(Buffer[r.buffer.upper()], r.first, r.length, r.move) for r in runs)

    def peer(saved: _Peer) -> Peer:
        return Peer(saved.rank, saved.channel, saved.move)

    return Step(
        tuple(peer(each) if isinstance(each, _Peer) else chunks(each) for each in step.sources),
        chunks(step.into),
        tuple(map(peer, step.to)),
        chunks(step.like),
        tuple(Position(*position) for position in step.after),
    )


def _saved_item(item: Step | Repeat) -> _Item:
    if isinstance(item, Repeat):
        return _Item(repeat=item.times, steps=list(map(_saved_step, item.steps)))
    return _Item(**msgspec.structs.asdict(_saved_step(item)))


def _saved_step(step: Step) -> _Step:
    def runs(chunks: Chunks) -> list[_Run]:
        names: tuple[Literal["input", "output", "scratch"], ...] = ("input", "output", "scratch")
        return [_Run(names[run.buffer], *run[1:]) for run in chunks]

    return _Step(
        [_Peer(*each) if isinstance(each, Peer) else runs(each) for each in step.sources],
        runs(step.into),
        [_Peer(*peer) for peer in step.to],
        runs(step.like),
        list(step.after),
    )
