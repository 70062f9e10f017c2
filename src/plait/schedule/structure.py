"""The verifier's first pass: each program is well formed, whatever the others do."""

from __future__ import annotations

from collections.abc import Iterator

from plait.errors import ScheduleError
from plait.schedule.agreement import AGREEMENT_CHANNEL, with_agreement, without_last_lane
from plait.schedule.collectives import Collective
from plait.schedule.spans import count_chunks
from plait.schedule.steps import Buffer, Chunk, Chunks, Lane, Peer, Program, Repeat, Step
from plait.schedule.verifiable import Verifiable


def name_step(rank: int, phase: int, lane: int, step: int) -> str:
    return f"rank {rank}, phase {phase}, lane {lane}, step {step}"


def name_chunk(chunk: Chunk) -> str:
    return f"{_name_buffer(chunk.buffer)} chunk {chunk.number}"


def _name_buffer(buffer: Buffer) -> str:
    return Buffer(buffer).name.lower()


def check_programs(schedule: Verifiable, collective: Collective) -> None:
    for rank, program in enumerate(schedule.programs):
        for fault in _program_faults(program, rank, schedule, collective):
            raise ScheduleError(f"rank {rank}: {fault}")


def check_steps(schedule: Verifiable, collective: Collective) -> None:
    for rank, program in enumerate(schedule.programs):
        held = [
            collective.held(buffer, rank, schedule.size, schedule.root) * program.chunks
            for buffer in (Buffer.INPUT, Buffer.OUTPUT)
        ] + [program.lengths[Buffer.SCRATCH]]
        for phase, lanes in enumerate(program.phases):
            for number, lane in enumerate(lanes):
                # The lanes before it have passed by now, so they can be unrolled.
                if (phase, number) == (0, len(lanes) - 1) and _has_agreement_lane(program):
                    continue
                for step, fault in _lane_faults(lane, program, held):
                    raise ScheduleError(f"{name_step(rank, phase, number, step)}: {fault}")


def _has_agreement_lane(program: Program) -> bool:
    """Only that lane may use the agreement's channel."""
    return program == with_agreement(without_last_lane(program))


def _program_faults(
    program: Program, rank: int, schedule: Verifiable, collective: Collective
) -> Iterator[str]:
    first = schedule.programs[0]
    if (program.rank, program.size) != (rank, schedule.size):
        yield f"the program is for rank {program.rank} of {program.size}, not of {schedule.size}"
    if program.chunks < 1:
        yield f"a block has at least one chunk, not {program.chunks}"
    if program.chunks != first.chunks:
        yield f"cuts a block into {program.chunks} chunks, but rank 0 into {first.chunks}"
    if not program.phases:
        yield "a program has at least one phase"
    if len(program.phases) != len(first.phases):
        yield f"has {len(program.phases)} phases, but rank 0 has {len(first.phases)}"
    for buffer in (Buffer.INPUT, Buffer.OUTPUT):
        expected = collective.blocks(buffer, schedule.size) * program.chunks
        if program.lengths[buffer] != expected:
            yield f"{_name_buffer(buffer)} has {expected} chunks, not {program.lengths[buffer]}"
    if program.lengths[Buffer.SCRATCH] < 0:
        yield f"scratch cannot have {program.lengths[Buffer.SCRATCH]} chunks"


def _lane_faults(lane: Lane, program: Program, held: list[int]) -> Iterator[tuple[int, str]]:
    position = 0
    for item in lane:
        times, body = item if isinstance(item, Repeat) else (1, (item,))
        if times < 1 or not body:
            yield position, "a repeat has at least one turn and one step"
        for offset, step in enumerate(body):
            for fault in _step_faults(step, program, held):
                yield position + offset, fault
        position += times * len(body)


def _step_faults(step: Step, program: Program, held: list[int]) -> Iterator[str]:
    for peer in (*step.sources, *step.to):
        if isinstance(peer, Peer):
            yield from _peer_faults(peer, program.size)
    operands = [source for source in step.sources if not isinstance(source, Peer)]
    if step.into:
        operands.append(step.into)
    for runs in (*operands, step.like):
        yield from _range_faults(runs, program)
    if not step.like:
        if operands:
            yield "names chunks, but has no `like` to give their lengths"
        return
    if not step.sources:
        yield "has data but no source"
    if not step.into and not step.to:
        yield "neither stores nor sends its data"
    if any(run.buffer == Buffer.SCRATCH for run in step.like):
        yield "`like` must name input or output, not scratch"
    count = count_chunks(step.like)
    for runs in operands:
        if count_chunks(runs) != count:
            yield f"an operand has {count_chunks(runs)} chunks, but `like` has {count}"
        for run in runs:
            if not held[run.buffer]:
                yield f"uses {name_chunk(Chunk(run.buffer, run.first))}, which only the root holds"
            is_partial = held[run.buffer] < program.lengths[run.buffer]
            if is_partial and (run.move or run.first + run.length > held[run.buffer]):
                yield f"may pass the {held[run.buffer]} chunks of its {_name_buffer(run.buffer)}"
    for run in step.into:
        if run.buffer == Buffer.INPUT:
            yield f"writes input chunk {run.first}, but the input is read-only"


def _peer_faults(peer: Peer, size: int) -> Iterator[str]:
    if not 0 <= peer.rank < size:
        yield f"peer {peer.rank} is not one of the ranks 0 to {size - 1}"
    if peer.channel == AGREEMENT_CHANNEL:
        yield f"channel {AGREEMENT_CHANNEL} is reserved for the agreement lane"
    if not 0 <= peer.channel <= AGREEMENT_CHANNEL:
        yield f"channel {peer.channel} is not one of 0 to {AGREEMENT_CHANNEL - 1}"


def _range_faults(runs: Chunks, program: Program) -> Iterator[str]:
    for buffer, first, length, _ in runs:
        if not Buffer.INPUT <= buffer <= Buffer.SCRATCH:
            yield f"there is no buffer {buffer}"
            continue
        total = program.lengths[buffer]
        if not 0 <= first < total:
            yield f"{name_chunk(Chunk(buffer, first))} is outside the buffer's {total} chunks"
        if not 1 <= length <= total:
            yield f"a run of {_name_buffer(buffer)} has 1 to {total} chunks, not {length}"
