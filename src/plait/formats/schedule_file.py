"""plait's schedule file: the programs of all ranks, step by step. docs/files.md describes it.

In version 2, a program may be a string: its JSON, deflated by zlib and in base64.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from plait.errors import UsageError
from plait.formats import files, limits
from plait.formats.collective_file import Definition
from plait.formats.format import Format
from plait.formats.limits import MAX_CHUNKS, MAX_RANKS
from plait.formats.timetable_file import SavedTimetable, widths_by_pair
from plait.schedule import Custom, Schedule, effort
from plait.schedule.collectives import Collective, collective_named
from plait.schedule.steps import Buffer, Chunks, Peer, Position, Program, Repeat, Run, Step

FORMAT = "plait-schedule"

_DEFLATED_VERSION = 2
_DEFLATED_FROM_STEPS = 1 << 16  # nobody reads so many, and they might not fit a file
_CHARACTERS_A_UNIT = 64  # of `effort`, beside one unit for each object and list

_BUFFERS: tuple[Literal["input", "output", "scratch"], ...] = ("input", "output", "scratch")

_Rank = Annotated[int, Meta(ge=0)]
_Number = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]


class _Run(Struct, array_like=True, forbid_unknown_fields=True):
    buffer: Literal["input", "output", "scratch"]
    first: _Number
    length: Annotated[int, Meta(ge=1, le=MAX_CHUNKS)] = 1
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
    scratch: Annotated[int, Meta(ge=0, le=MAX_CHUNKS)] = 0
    phases: list[list[list[_Item]]]


class _File(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    format: str
    version: int
    collective: str | Definition
    root: int = 0
    chunks: Annotated[int, Meta(ge=1, le=MAX_CHUNKS)] = 1
    byte_range: tuple[int, int] | None = None
    wiring: list[tuple[_Rank, _Rank, Annotated[int, Meta(ge=1, le=MAX_CHUNKS)]]] = []
    programs: Annotated[list[_Program | bytes], Meta(max_length=MAX_RANKS)] = []
    timetable: SavedTimetable | None = None


def read_schedule(text: str, stem: str) -> Schedule:
    file = files.decode(text, FORMAT, _File, _DEFLATED_VERSION)
    if bool(file.programs) == bool(file.timetable):
        raise UsageError("a schedule has either programs or a timetable")
    named = file.collective
    collective = collective_named(named) if isinstance(named, str) else named.custom()
    if file.timetable:
        collective.check_group(file.timetable.ranks, file.root)
        timetable = file.timetable.timetable(collective, file.root, file.chunks)
        limits.check_timetable(timetable)
        schedule = Schedule.of(timetable, stem)
    else:
        schedule = Schedule(stem, collective, _programs(file, collective), file.root)
        schedule.wiring = widths_by_pair(file.wiring) or None
        if any(a == b or max(a, b) >= schedule.size for a, b, _ in file.wiring):
            raise UsageError(f"each link of wiring joins two of the ranks 0 to {schedule.size - 1}")
    schedule.byte_range = file.byte_range
    return schedule


def _programs(file: _File, collective: Collective) -> list[Program]:
    size = len(file.programs)
    collective.check_group(size, file.root)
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
        for rank, program in enumerate(_inflated(file.programs))
    ]
    limits.check_programs(programs, collective)
    return programs


def _inflated(programs: list[_Program | bytes]) -> Iterator[_Program]:
    for rank, program in enumerate(programs):
        if isinstance(program, _Program):
            yield program
            continue
        inflater = zlib.decompressobj()
        try:
            text = inflater.decompress(program, files.MAX_FILE_BYTES).decode()
        except (zlib.error, UnicodeDecodeError) as error:
            raise UsageError(f"the program of rank {rank} is damaged: {error}") from None
        if not inflater.eof:
            limit = files.MAX_FILE_BYTES >> 20
            raise UsageError(f"the program of rank {rank} is cut short, or over {limit} MiB")
        effort.spend(len(text) / _CHARACTERS_A_UNIT + text.count("{") + text.count("["))
        yield files.parse(text, _Program)


def write(schedule: Schedule) -> bytes:
    definition = schedule.definition
    file = _File(
        format=FORMAT,
        version=files.VERSION,
        collective=Definition.of(definition) if isinstance(definition, Custom) else definition.name,
        root=schedule.root,
        chunks=schedule.programs[0].chunks,
        byte_range=schedule.byte_range,
    )
    if schedule.timetable:
        file.timetable = SavedTimetable.of(schedule.timetable)
    else:
        file.wiring = [(*pair, width) for pair, width in (schedule.wiring or {}).items()]
        saved = map(_saved_program, schedule.programs)
        lanes = (lane for each in schedule.programs for phase in each.phases for lane in phase)
        if sum(map(len, lanes)) < _DEFLATED_FROM_STEPS:
            file.programs = list(saved)
        else:
            limits.check_programs(schedule.programs, definition)  # or it could not be read again
            file.version = _DEFLATED_VERSION
            with effort.without_collector():
                file.programs = [zlib.compress(msgspec.json.encode(each)) for each in saved]
    return files.encode(file)


def _saved_program(program: Program) -> _Program:
    phases = [[list(map(_saved_item, lane)) for lane in phase] for phase in program.phases]
    return _Program(scratch=program.lengths[Buffer.SCRATCH], phases=phases)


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
        return _Item(repeat=item.times, steps=list(map(_saved_item, item.steps)))
    return _Item(
        [_Peer(*each) if isinstance(each, Peer) else _saved_runs(each) for each in item.sources],
        _saved_runs(item.into),
        [_Peer(*peer) for peer in item.to],
        _saved_runs(item.like),
        list(item.after),
    )


def _saved_runs(chunks: Chunks) -> list[_Run]:
    return [_Run(_BUFFERS[buffer], first, length, move) for buffer, first, length, move in chunks]


FORMATS = (
    Format("a schedule of plait's", FORMAT, schedule=read_schedule, writer=("plait", write)),
)
