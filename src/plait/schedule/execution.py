"""The verifier's third pass: run the steps on symbolic values, watching every access."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import ScheduleError
from plait.schedule import effort
from plait.schedule.ordering import Event
from plait.schedule.steps import Buffer, Chunk, Peer
from plait.schedule.structure import name_chunk
from plait.schedule.values import Value, Values, name_ranks
from plait.schedule.verifiable import Verifiable


class _Cell:
    """A chunk's value, and the accesses that the next write must follow."""

    __slots__ = ("readers", "senders", "value", "writer")

    def __init__(self, value: Value, writer: Event | None = None) -> None:
        self.value = value
        self.writer = writer
        self.readers: dict[int, Event] = {}
        """The latest of each lane."""
        self.senders: list[Event] = []
        """The steps that may have sent it zero-copy."""


class _Overwrite(NamedTuple):
    """A write to a chunk that an earlier step of the phase may have sent zero-copy."""

    send: Event
    write: Event
    value: Value
    """What was sent."""


class Execution:
    """One run of a schedule, in place or not. Without races, one order stands for all."""

    def __init__(self, schedule: Verifiable, values: Values, *, in_place: bool) -> None:
        self._schedule = schedule
        self._collective = collective = schedule.definition
        self._values = values
        self._in_place = in_place
        self._chunks = schedule.programs[0].chunks
        self._results: dict[Event, list[Value]] = {}
        self._lengths: dict[Event, set[object]] = {}
        self._memory = [self._load_input(rank) for rank in range(schedule.size)]
        self.serves_uneven = collective.has_counts
        self.overwrites_output = False
        self.reductions: set[Value] = set()
        self._overwrites: list[_Overwrite] = []

    def run(self, phases: Sequence[Sequence[Event]]) -> list[list[Value]]:
        """Each rank's output, checked against the collective's postcondition."""
        for events in phases:
            for event in events:
                self._run_step(event)
            for event in () if self._collective.keeps_scratch else events:
                for chunk in event.step.into:
                    if chunk.buffer == Buffer.SCRATCH:
                        self._memory[event.rank].pop(chunk, None)
        held = self._schedule.held
        return [
            [self._checked_output(rank, chunk) for chunk in held(Buffer.OUTPUT, rank)]
            for rank in range(self._schedule.size)
        ]

    def allows_zero_copy(self, uneven: bool) -> bool:
        """After `run`: whether each chunk that is sent stays as it is until all have received it.

        A step has read its sources before it sends, so a message from it shows that it is done.
        """

        def waits(overwrite: _Overwrite) -> bool:
            send, write, value = overwrite
            length = (value.index, value.count) if uneven else value.index
            return all(
                write.follows_by_messages(receiver, lambda each: length in self._lengths_in(each))
                for receiver in send.receivers
            )

        return effort.if_affordable(lambda: all(map(waits, self._overwrites)))

    def _load_input(self, rank: int) -> dict[Chunk, _Cell]:
        return {
            self._locate(rank, chunk): _Cell(self._values.input(rank, chunk.number))
            for chunk in self._schedule.held(Buffer.INPUT, rank)
        }

    def _locate(self, rank: int, chunk: Chunk) -> Chunk:
        """One name for the memory that input and output share in place."""
        per_rank = self._collective.per_rank
        if not self._in_place or chunk.buffer == Buffer.SCRATCH or chunk.buffer in per_rank:
            return chunk
        if per_rank:
            return Chunk(per_rank[0], rank * self._chunks + chunk.number)
        return Chunk(Buffer.OUTPUT, chunk.number)

    def _run_step(self, event: Event) -> None:
        step = event.step
        if not step.like:
            return
        self._check_overlap(event)
        operands = [
            self._results[event.senders[source]]
            if isinstance(source, Peer)
            else [self._read(event, chunk) for chunk in source]
            for source in step.sources
        ]
        results = self._results[event] = self._combine(event, operands)
        # Sources need no such check: input fits by definition, and output was checked on writing.
        for chunk, value in zip(step.like, results, strict=True):
            self._check_length(event, chunk, value)
        only = step.sources[0] if len(operands) == 1 else None
        for position, chunk in enumerate(step.into):
            self._check_length(event, chunk, results[position])
            copied = None if only is None or isinstance(only, Peer) else only[position]
            if copied is None or self._locate(event.rank, copied) != self._locate(
                event.rank, chunk
            ):
                self._write(event, chunk, results[position])
        for sent in step.zero_copy_chunks():
            self._memory[event.rank][self._locate(event.rank, sent)].senders.append(event)

    def _combine(self, event: Event, operands: Sequence[list[Value]]) -> list[Value]:
        if len(operands) == 1:
            return operands[0]
        try:
            columns = zip(*operands, strict=True)
            results = [self._values.reduce(column, event.step.action) for column in columns]
        except ScheduleError as error:
            raise event.fault(str(error)) from None
        self.reductions.update(results)
        return results

    def _check_overlap(self, event: Event) -> None:
        if len(event.step.into) < 2:
            return
        written: dict[Chunk, int] = {}
        for position, chunk in enumerate(event.step.into):
            if written.setdefault(self._locate(event.rank, chunk), position) != position:
                raise event.fault(f"writes {name_chunk(chunk)} twice")
        for source in event.step.sources:
            if not isinstance(source, Peer):
                for position, chunk in enumerate(source):
                    if written.get(self._locate(event.rank, chunk), position) != position:
                        raise event.fault(f"source and target overlap at {name_chunk(chunk)}")

    def _check_length(self, event: Event, chunk: Chunk, value: Value) -> None:
        if chunk.buffer == Buffer.SCRATCH:
            return
        index, count = self._values.length_of(event.rank, chunk)
        if index != value.index:
            raise event.fault(f"{value} may differ in length from {name_chunk(chunk)}")
        if count != value.count:
            self.serves_uneven = False

    def _read(self, event: Event, chunk: Chunk) -> Value:
        cell = self._memory[event.rank].get(self._locate(event.rank, chunk))
        if cell is None:
            raise event.fault(f"reads {name_chunk(chunk)} before it is written")
        self._check_order(cell.writer, "writes", event, "reads", chunk, (cell.value,))
        cell.readers[event.lane] = event
        return cell.value

    def _write(self, event: Event, chunk: Chunk, value: Value) -> None:
        cells, location = self._memory[event.rank], self._locate(event.rank, chunk)
        if (cell := cells.get(location)) is not None:
            self._check_order(cell.writer, "writes", event, "writes", chunk, (cell.value, value))
            for reader in cell.readers.values():
                self._check_order(reader, "reads", event, "writes", chunk, (cell.value, value))
            self._overwrites += (
                _Overwrite(send, event, cell.value)
                for send in cell.senders
                if send.phase == event.phase
            )
            self.overwrites_output |= chunk.buffer == Buffer.OUTPUT
        cells[location] = _Cell(value, event)

    def _check_order(
        self,
        earlier: Event | None,
        earlier_access: str,
        event: Event,
        access: str,
        chunk: Chunk,
        contested: tuple[Value, ...],
    ) -> None:
        if earlier is None or event.locally_follows(earlier):
            return

        # Later slices skip signals and empty messages. So a message orders two accesses in every
        # slice only if it carries data as long as theirs.
        def sent_in_even_call(send: Event) -> bool:
            return any(value.index in self._lengths_in(send) for value in contested)

        def sent_in_uneven_call(send: Event) -> bool:
            return any((value.index, value.count) in self._lengths_in(send) for value in contested)

        if not event.follows_by_messages(earlier, sent_in_even_call):
            raise event.fault(
                f"race: {access} {name_chunk(chunk)}, which lane {earlier.lane}, "
                f"step {earlier.number} {earlier_access}, and nothing orders them in every slice"
            )
        if self.serves_uneven:
            self.serves_uneven = event.follows_by_messages(earlier, sent_in_uneven_call)

    def _lengths_in(self, send: Event) -> set[object]:
        """Of each chunk of a message: its index, and that together with its count."""
        if send not in self._lengths:
            values = self._results.get(send, ())
            self._lengths[send] = {key for v in values for key in (v.index, (v.index, v.count))}
        return self._lengths[send]

    def _checked_output(self, rank: int, chunk: Chunk) -> Value:
        cell = self._memory[rank].get(self._locate(rank, chunk))
        if cell is None:
            raise ScheduleError(f"rank {rank}: no step writes {name_chunk(chunk)}")
        block, index = divmod(chunk.number, self._chunks)
        bits, given = self._collective.origin(rank, block, self._schedule.size, self._schedule.root)
        value, number = cell.value, given * self._chunks + index
        if (value.number, value.ranks) == (number, bits):
            return value
        if value.number == number and not value.ranks & ~bits:
            fault = f"lacks the contribution of {name_ranks(bits & ~value.ranks)}"
        else:
            fault = f"holds {value}, not input chunk {number} of {name_ranks(bits)}"
        raise ScheduleError(f"{cell.writer or f'rank {rank}'}: {name_chunk(chunk)} {fault}")
