"""Turns any schedule into threadblocks: one for each end of a connection, and one for local steps.

Every value gets a place of its own, and each send is written together with its receive. So a step
waits only for the steps that make its operands, and the result cannot deadlock. In place, a write
to the output must also wait for the readers of the input that lies there.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from plait.formats.msccl.threadblocks import (
    MAX_PEERS,
    NOBODY,
    NOWHERE,
    Document,
    Gpu,
    Operation,
    Threadblock,
    title_of,
)
from plait.schedule import Schedule
from plait.schedule.dataflow import Dataflow, Node
from plait.schedule.steps import CALLERS_BUFFERS, Buffer, Chunk, Position


def document_of(
    schedule: Schedule,
    flow: Dataflow,
    *,
    in_place: bool,
    staged: bool,
    channels: int,
    instances: int,
) -> Document:
    """A pair of ranks takes `channels` in turn. An instance has its own, and part of each chunk.

    With `staged`, results go to scratch and are copied out last, so that no step waits on the way.
    """
    writer = _Writer(schedule, flow, channels, staged)
    used = channels * (max(writer.bands.values(), default=0) + 1)
    gpus = [_repeated(rank.gpu(in_place), instances, used) for rank in writer.ranks]
    name = f"{title_of(schedule.collective, schedule.size, schedule.root)}-{schedule.name}"
    length = max(schedule.programs[0].lengths[:2]) * instances
    return Document(name, schedule.collective, length, gpus, in_place, not in_place)


class _Rank:
    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._lengths = [len(schedule.held(buffer, rank)) for buffer in CALLERS_BUFFERS]
        self._scratch = 0
        self._lanes: dict[tuple[int, int, int], int] = {}
        self._steps: list[list[tuple[Operation, list[Position]]]] = []
        self._writers: dict[Chunk, Position] = {}
        self._readers: dict[Chunk, list[Position]] = defaultdict(list)
        per_rank, own = schedule.definition.per_rank, rank * schedule.programs[0].chunks
        self._input_ahead = own if Buffer.INPUT in per_rank else -own * bool(per_rank)
        """In place, the number of a chunk as input, less its number as output."""

    def new_scratch(self) -> Chunk:
        self._scratch += 1
        return Chunk(Buffer.SCRATCH, self._scratch - 1)

    def add(
        self, operation: Operation, send: int = NOBODY, receive: int = NOBODY, channel: int = 0
    ) -> None:
        lane = self._lanes.setdefault((send, receive, channel), len(self._lanes))
        if lane == len(self._steps):
            self._steps.append([])
        position = Position(lane, len(self._steps[lane]))
        used = operation.source, operation.target
        self._steps[lane].append(
            (operation, [self._writers[c] for c in used if c in self._writers])
        )
        self._readers[operation.source].append(position)
        if operation.target != NOWHERE:
            self._writers[operation.target] = position

    def gpu(self, in_place: bool) -> Gpu:
        waits = [self._waits(lane, in_place) for lane in range(len(self._steps))]
        # A step waits for one other, so the further ones become nops before it.
        numbers: list[list[int]] = []
        for own in waits:
            numbers.append([])
            for awaited in own:
                numbers[-1].append((numbers[-1][-1] if numbers[-1] else -1) + max(len(awaited), 1))
        blocks = []
        for ends, steps, own in zip(self._lanes, self._steps, waits, strict=True):
            operations: list[Operation] = []
            for (operation, _), awaited in zip(steps, own, strict=True):
                after = [Position(lane, numbers[lane][step]) for lane, step in awaited]
                operations += (Operation("nop", length=0, after=each) for each in after[1:])
                operations.append(operation._replace(after=after[0] if after else None))
            blocks.append(Threadblock(*ends, operations))
        return Gpu((self._lengths[0], self._lengths[1], self._scratch), blocks)

    def _waits(self, lane: int, in_place: bool) -> list[list[Position]]:
        """For each step, those of other lanes that the lane has not yet waited for."""
        known: dict[int, int] = {}
        waits = []
        for operation, awaited in self._steps[lane]:
            if in_place and operation.target.buffer == Buffer.OUTPUT:
                beneath = Chunk(Buffer.INPUT, operation.target.number + self._input_ahead)
                if beneath != NOWHERE and (operation.kind, operation.source) != ("cpy", beneath):
                    awaited = awaited + self._readers.get(beneath, [])
            latest = dict(sorted(awaited))
            news = {k: step for k, step in latest.items() if k != lane and step > known.get(k, -1)}
            known |= news
            waits.append([Position(*each) for each in news.items()])
        return waits


class _Writer:
    def __init__(self, schedule: Schedule, flow: Dataflow, channels: int, staged: bool) -> None:
        self.ranks = [_Rank(schedule, rank) for rank in range(schedule.size)]
        self.bands = _bands(flow)
        self._channels = channels
        self._messages: Counter[tuple[int, int]] = Counter()
        outputs = [
            (node, Chunk(Buffer.OUTPUT, number))
            for output in flow.outputs
            for number, node in enumerate(output)
        ]
        self._places = {node: place for node, place in outputs if node.operands and not staged}
        self._fused = {
            operand
            for node in flow.nodes
            for operand in node.operands
            if not node.is_arrival and operand.is_arrival and operand.uses == 1
        }
        for node in (node for node in flow.nodes if node not in self._fused):
            if not node.operands:
                self._places[node] = Chunk(Buffer.INPUT, node.number)
            elif node.is_arrival:
                self._transfer(node, Operation("r", target=self._place(node)))
            else:
                self._reduce(node)
        for node, place in outputs:
            if self._places[node] != place:
                self.ranks[node.rank].add(Operation("cpy", self._places[node], place))

    def _place(self, node: Node) -> Chunk:
        if node not in self._places:
            self._places[node] = self.ranks[node.rank].new_scratch()
        return self._places[node]

    def _transfer(self, arrival: Node, receive: Operation) -> None:
        [sent] = arrival.operands
        channel = self._messages[sent.rank, arrival.rank] % self._channels
        channel += self.bands[sent.rank, arrival.rank] * self._channels
        self._messages[sent.rank, arrival.rank] += 1
        self.ranks[sent.rank].add(
            Operation("s", self._places[sent]), send=arrival.rank, channel=channel
        )
        self.ranks[arrival.rank].add(receive, receive=sent.rank, channel=channel)

    def _reduce(self, node: Node) -> None:
        rank, final = self.ranks[node.rank], self._place(node)
        first, *rest = node.operands
        if first in self._fused and rest[0] not in self._fused:
            first, rest[0] = rest[0], first
        if first in self._fused:
            self._transfer(first, Operation("r", target=self._place(first)))
        # In place, the output may still hold an operand, so partial results stay out of it.
        so_far, is_own = self._places[first], False
        for operand in rest:
            if operand in self._fused:
                target = final if operand is rest[-1] else so_far if is_own else rank.new_scratch()
                self._transfer(operand, Operation("rrc", so_far, target))
            else:
                target = so_far if is_own else rank.new_scratch()
                if not is_own:
                    rank.add(Operation("cpy", so_far, target))
                rank.add(Operation("re", self._places[operand], target))
            so_far, is_own = target, True
        if so_far != final:
            rank.add(Operation("cpy", so_far, final))


def _bands(flow: Dataflow) -> dict[tuple[int, int], int]:
    """For each pair of ranks, the first set of channels on which both have room for a peer."""
    bands: dict[tuple[int, int], int] = {}
    sending, receiving = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    pairs = {(node.operands[0].rank, node.rank) for node in flow.nodes if node.is_arrival}
    for source, target in sorted(pairs):
        band = 0
        while MAX_PEERS in (sending[source, band], receiving[target, band]):
            band += 1
        bands[source, target] = band
        sending[source, band] += 1
        receiving[target, band] += 1
    return bands


def _repeated(gpu: Gpu, instances: int, channels: int) -> Gpu:
    def copy(operation: Operation, instance: int) -> Operation:
        source, target = (
            place
            if place == NOWHERE
            else place._replace(number=place.number * instances + instance)
            for place in (operation.source, operation.target)
        )
        if after := operation.after:
            after = after._replace(lane=after.lane + instance * len(gpu.threadblocks))
        return operation._replace(source=source, target=target, after=after)

    blocks = [
        Threadblock(send, receive, channel + instance * channels, [copy(o, instance) for o in own])
        for instance in range(instances)
        for send, receive, channel, own in gpu.threadblocks
    ]
    inputs, outputs, scratch = (length * instances for length in gpu.lengths)
    return Gpu((inputs, outputs, scratch), blocks)
