"""How much a schedule's file may ask of the verifier, which follows every chunk of every step.

A few bytes can stand for millions of those, so the work also has a bound that grows with the file.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from plait.errors import UsageError
from plait.schedule import effort
from plait.schedule.collectives import Collective
from plait.schedule.spans import count_chunks
from plait.schedule.steps import CALLERS_BUFFERS, Program, Repeat
from plait.schedule.timetable import Timetable

MAX_RANKS = 4096
MAX_CHUNKS = 1 << 22
MAX_STEPS = 1 << 21

_WORK_OF_ANY_FILE = 1 << 18
_WORK_A_CHARACTER = 48  # the densest built-in, at its largest, needs about 35
_MAX_WORK = 1 << 25
_WORK_A_STEP = 4


def work_for(text: str) -> AbstractContextManager[None]:
    """Within this, verifying takes no more than a file of that length is allowed."""
    characters = len(text) - sum(map(text.count, " \t\r\n"))
    units = min(_WORK_OF_ANY_FILE + _WORK_A_CHARACTER * characters, _MAX_WORK)
    refusal = f"it is too much work to verify: the limit is {units:,} units for a file of this size"
    return effort.limited(units, refusal)


def check_chunks(handled: int) -> None:
    if handled > MAX_CHUNKS:
        raise UsageError(f"it handles {handled:,} chunks, and the limit is {MAX_CHUNKS:,}")


def check_programs(programs: Sequence[Program], collective: Collective) -> None:
    steps = chunks = waits = 0
    for item in (item for p in programs for phase in p.phases for lane in phase for item in lane):
        times, body = item if isinstance(item, Repeat) else (1, (item,))
        for step in body:
            ends = len(step.sources) + len(step.to)
            steps += times
            chunks += times * max(count_chunks(step.like), 1) * max(ends, 1)
            waits += times * len(step.after)
    check_chunks(chunks + sum(sum(program.lengths) for program in programs))
    if steps > MAX_STEPS:
        raise UsageError(f"it has {steps:,} steps, and the limit is {MAX_STEPS:,}")
    held = _blocks_held(collective, len(programs)) * programs[0].chunks
    effort.spend(_WORK_A_STEP * steps + chunks + waits + held)


def check_timetable(timetable: Timetable) -> None:
    size, collective = timetable.widths.size, timetable.collective
    blocks = sum(collective.blocks(buffer, size) for buffer in CALLERS_BUFFERS)
    check_chunks(size * (blocks * timetable.chunks + len(timetable.steps)) + 3 * timetable.sends)
    held = _blocks_held(collective, size) * timetable.chunks
    effort.spend(2 * held + (2 * _WORK_A_STEP + 3) * timetable.sends)


def _blocks_held(collective: Collective, size: int) -> int:
    """In the inputs and outputs of all ranks."""
    return sum(collective.held(b, rank, size, 0) for b in CALLERS_BUFFERS for rank in range(size))
