"""How large a schedule's file may be. The verifier follows every chunk, so these bound its work."""

from plait.errors import UsageError
from plait.schedule.steps import Buffer
from plait.schedule.timetable import Timetable

MAX_RANKS = 4096
MAX_CHUNKS = 1 << 22


def check_chunks(handled: int) -> None:
    if handled > MAX_CHUNKS:
        raise UsageError(f"it handles {handled:,} chunks, and the limit is {MAX_CHUNKS:,}")


def check_timetable(timetable: Timetable) -> None:
    size = timetable.widths.size
    blocks = sum(timetable.collective.blocks(b, size) for b in (Buffer.INPUT, Buffer.OUTPUT))
    check_chunks(size * (blocks * timetable.chunks + len(timetable.steps)) + 3 * timetable.sends)
