"""The verifier's third pass for Adasum: weights come from whole vectors, and the tree is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from plait.errors import ScheduleError
from plait.schedule.adasum import Adasum, Fork, Tree
from plait.schedule.execution import Execution
from plait.schedule.ordering import Event
from plait.schedule.steps import Action, Buffer, Chunk, Peer
from plait.schedule.structure import name_chunk
from plait.schedule.values import Value, Values
from plait.schedule.verifiable import Verifiable

Products = Counter[tuple[Tree, Tree, int]]
"""How often each chunk of each pair of vectors is counted."""


class WeighingExecution(Execution):
    def __init__(self, schedule: Verifiable, values: Values, *, in_place: bool) -> None:
        super().__init__(schedule, values, in_place=in_place)
        assert isinstance(schedule.definition, Adasum)
        self._wanted = schedule.definition.tree()
        self._products: list[Products] = [Counter() for _ in range(schedule.size)]
        self._sent: dict[Event, Products] = {}
        self._weighed: dict[int, tuple[Tree, Tree]] = {}
        self._sliced_in: dict[int, int] = {}
        """The latest phase in which each rank has measured or blended."""
        self._trees: dict[Value, Tree] = {}

    def _tree(self, value: Value) -> Tree:
        if not value.operands:
            return value.ranks.bit_length() - 1
        if value not in self._trees:
            self._trees[value] = Fork(value.how, tuple(map(self._tree, value.operands)))
        return self._trees[value]

    def _run_step(self, event: Event) -> None:
        action = event.step.action
        if action >= Action.MEASURE and event.lane:
            raise event.fault("Adasum's steps share a rank's products, and so belong in lane 0")
        for sender in event.senders.values():
            if (sender in self._sent) != (action >= Action.SHARE):
                raise event.fault(f"expects another kind of message than {sender} sends")
        if action >= Action.SHARE:
            self._pass_products(event)
        else:
            super()._run_step(event)

    def _pass_products(self, event: Event) -> None:
        step, rank = event.step, event.rank
        if step.like or len(step.sources) + bool(step.to) > 1:
            raise event.fault("a step on products names no chunks, and either sends or receives")
        if self._sliced_in.get(rank) == event.phase:
            raise event.fault("it runs in the first slice only, so it must come first in its phase")
        if step.to:
            self._sent[event] = self._products[rank]
        for sender in event.senders.values():
            own = self._products[rank] if step.action == Action.SHARE else Products()
            self._products[rank] = own + self._sent[sender]
        if step.action == Action.SETTLE:
            products, self._products[rank] = self._products[rank], Counter()
            first, second, _ = next(iter(products), (0, 0, 0))
            if products != Counter((first, second, number) for number in range(self._chunks)):
                raise event.fault("its products do not count each chunk of one pair just once")
            self._weighed[rank] = first, second

    def _combine(self, event: Event, operands: Sequence[list[Value]]) -> list[Value]:
        step = event.step
        if step.action < Action.MEASURE:
            return super()._combine(event, operands)
        messages = [i for i, source in enumerate(step.sources) if isinstance(source, Peer)]
        is_measure = step.action == Action.MEASURE
        stores = {chunk.buffer for chunk in step.into}
        if len(operands) != 2 or step.to or (is_measure and (len(messages), stores) != _MEASURED):
            raise event.fault("it takes two operands and stores; to measure, a message in scratch")
        self._sliced_in[event.rank] = event.phase
        pairs = list(zip(*operands, strict=True))
        for a, b in (pair for pair in pairs if pair[0].number != pair[1].number):
            raise event.fault(f"pairs {a} with {b}")
        if is_measure:
            counted = Counter((self._tree(a), self._tree(b), a.number) for a, b in pairs)
            self._products[event.rank] = self._products[event.rank] + counted
            return operands[messages[0]]
        if any((self._tree(a), self._tree(b)) != self._weighed.get(event.rank) for a, b in pairs):
            raise event.fault("blends with weights that are not those of its operands")
        return super()._combine(event, operands)

    def _checked_output(self, rank: int, chunk: Chunk) -> Value:
        value = super()._checked_output(rank, chunk)
        if self._tree(value) != self._wanted:
            raise ScheduleError(f"rank {rank}: {name_chunk(chunk)} is not the operator's tree")
        return value


_MEASURED = (1, {Buffer.SCRATCH})
