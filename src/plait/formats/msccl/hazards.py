"""Threadblocks that are right on paper, but that the runtimes refuse, miscount or hang on."""

from __future__ import annotations

import itertools

from plait.errors import ScheduleError
from plait.formats.msccl import importer
from plait.formats.msccl.threadblocks import (
    MESSAGE_BYTES,
    NOWHERE,
    Document,
    Gpu,
    Operation,
)
from plait.schedule.steps import Position


def hazard_in(document: Document, most_bytes: int) -> str | None:
    """In calls of up to `most_bytes`. The document has been verified as it is written."""
    for rank, gpu in enumerate(document.gpus):
        if fault := _bad_nop(gpu):
            return f"on rank {rank}, {fault}"
    chunk_bytes = max(-(-most_bytes // document.length), 1)
    together = max(MESSAGE_BYTES[document.protocol] // chunk_bytes, 1)
    gpus = [_cut(gpu, together) for gpu in document.gpus]
    if gpus != document.gpus:
        try:
            importer.schedule_of(document._replace(gpus=gpus), document.name)
        except ScheduleError:
            return "steps of several chunks could deadlock or race once the chunks are large"
    return None


def _bad_nop(gpu: Gpu) -> str | None:
    """A nop becomes one more wait of the next step, and steps are counted by their waits."""
    awaited = {each.after for block in gpu.threadblocks for each in block.operations}
    for lane, block in enumerate(gpu.threadblocks):
        for number, each in enumerate(block.operations):
            if each.kind != "nop":
                continue
            place = f"step {number} of threadblock {lane}"
            if (lane, number) in awaited:
                return f"a step waits for the nop at {place}"
            if not all(step.after for step in block.operations[number : number + 2]):
                return f"the nop at {place} or the step after it has no dependency"
    return None


def _cut(gpu: Gpu, together: int) -> Gpu:
    """As the runtimes run it: a step moves so many chunks at a time, each lot in one message."""

    def lots(operation: Operation) -> range:
        return range(0, max(operation.length, 1), together)

    ends = [
        list(itertools.accumulate(len(lots(each)) for each in block.operations))
        for block in gpu.threadblocks
    ]

    def lot(whole: Operation, first: int) -> Operation:
        source, target = (
            place if place == NOWHERE else place._replace(number=place.number + first)
            for place in (whole.source, whole.target)
        )
        after = None
        if whole.after and not first:
            after = Position(whole.after.lane, ends[whole.after.lane][whole.after.step] - 1)
        return Operation(whole.kind, source, target, min(together, whole.length - first), after)

    blocks = [
        block._replace(operations=[lot(o, first) for o in block.operations for first in lots(o)])
        for block in gpu.threadblocks
    ]
    return gpu._replace(threadblocks=blocks)
