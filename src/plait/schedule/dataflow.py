"""What a verified schedule computes, a chunk at a time, without its buffers, lanes and signals."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from plait.schedule.ordering import Event, order_phase
from plait.schedule.schedule import Schedule
from plait.schedule.steps import Buffer, Peer
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology.widths import Widths


class Node:
    """A chunk on a rank: an input, the arrival of another rank's node, or a reduction."""

    __slots__ = ("depth", "number", "operands", "rank", "uses")

    def __init__(self, rank: int, operands: tuple[Node, ...] = (), number: int = 0) -> None:
        self.rank = rank
        self.operands = operands
        self.number = number
        """Which chunk of the input it is."""
        self.depth: int = max((each.depth for each in operands), default=0) + self.is_arrival
        """The most messages on a way to it."""
        self.uses = 0

    @property
    def is_arrival(self) -> bool:
        return len(self.operands) == 1


class Dataflow(NamedTuple):
    nodes: list[Node]
    """Those that an output depends on, each after its operands."""
    outputs: list[list[Node]]


def dataflow_of(schedule: Schedule) -> Dataflow:
    _ = schedule.proof
    memory = [
        {chunk: Node(rank, number=chunk.number) for chunk in schedule.held(Buffer.INPUT, rank)}
        for rank in range(schedule.size)
    ]
    nodes = [node for cells in memory for node in cells.values()]
    results: dict[Event, list[Node]] = {}
    for phase in range(len(schedule.programs[0].phases)):
        for event in (each for each in order_phase(schedule.programs, phase) if each.step.like):
            operands = []
            for source in event.step.sources:
                if isinstance(source, Peer):
                    operands.append(
                        [Node(event.rank, (n,)) for n in results[event.senders[source]]]
                    )
                    nodes += operands[-1]
                else:
                    operands.append([memory[event.rank][chunk] for chunk in source])
            if len(operands) > 1:
                operands = [[Node(event.rank, column) for column in zip(*operands, strict=True)]]
                nodes += operands[0]
            results[event] = operands[0]
            memory[event.rank].update(zip(event.step.into, operands[0], strict=False))
    outputs = [
        [cells[chunk] for chunk in schedule.held(Buffer.OUTPUT, rank)]
        for rank, cells in enumerate(memory)
    ]
    for node in (node for output in outputs for node in output):
        node.uses += 1
    for node in reversed(nodes):
        for operand in node.operands if node.uses else ():
            operand.uses += 1
    return Dataflow([node for node in nodes if node.uses], outputs)


def timetable_of(schedule: Schedule) -> Timetable:
    """Each send at its earliest, on links of width 1. It is wrong if one slot does not suffice."""
    nodes = dataflow_of(schedule).nodes
    arrivals = [node for node in nodes if node.is_arrival]
    widths = Widths(schedule.size, {(node.operands[0].rank, node.rank): 1 for node in arrivals})
    empty = Timetable(schedule.definition, schedule.root, schedule.programs[0].chunks, (), widths)
    inputs = empty.addresses(Buffer.INPUT)
    addresses: dict[Node, int] = {}
    steps: dict[int, set[Send]] = defaultdict(set)
    for node in nodes:
        first = node.operands[0] if node.operands else None
        addresses[node] = addresses[first] if first else inputs[node.rank][node.number]
        if first and node.is_arrival:
            steps[node.depth].add(Send(addresses[node], first.rank, node.rank))
    beats = (tuple(sorted(sends)) for _, sends in sorted(steps.items()))
    return empty._replace(
        steps=tuple(Beat(widths.rounds_for(s[1:] for s in sends), sends) for sends in beats)
    )
