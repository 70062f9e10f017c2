"""A phase of all ranks as arrays, for work on a million steps.

Steps are numbered rank by rank and lane by lane, with repeats unrolled.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.errors import ScheduleError
from plait.schedule.agreement import AGREEMENT_CHANNEL
from plait.schedule.pipeline import Pipeline
from plait.schedule.steps import Buffer, Chunks, Peer, Program, Repeat, Step

Numbers = np.ndarray[Any, np.dtype[np.int64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]


class Runs(NamedTuple):
    """The runs of many lists of chunks, one list after another."""

    owner: Numbers
    """The number of each run's list."""
    buffer: Numbers
    first: Numbers
    length: Numbers
    move: Numbers

    @classmethod
    def of(cls, lists: Sequence[Chunks]) -> Runs:
        return cls(*_table(lists, 4))

    def chunks(self, lists: int) -> Numbers:
        """How many each list has."""
        return np.bincount(self.owner, self.length, lists).astype(np.int64)


class Messages(NamedTuple):
    """Channel by channel, in the order in which they are sent."""

    sender: Numbers
    receiver: Numbers
    source: Numbers
    """Its place in `Graph.sources`."""
    channel: Numbers
    follows_one: Flags
    """Whether the message before it is on the same channel."""


class Graph:
    """Raises `ScheduleError`, without the verifier's detail, if steps do not match or deadlock."""

    def __init__(self, programs: Sequence[Program], phase: int) -> None:
        self.size = len(programs)
        lanes = [lane for program in programs for lane in program.phases[phase]]
        self.steps, self.turn, lengths = _unrolled(lanes)
        """The steps as they are written, and the turn of its repeat that each is on."""
        lanes_by_rank = _lengths([program.phases[phase] for program in programs])
        self.lane = np.repeat(np.arange(len(lanes)), lengths)
        """Numbered through all ranks."""
        self.rank = np.repeat(np.arange(self.size), lanes_by_rank)[self.lane]
        self.like = Runs.of(self.column("like"))
        _require(self.like.length > 0)
        self.width = self.like.chunks(len(self.steps))

        by_step = self.column("sources")
        self.sources: list[Chunks | Peer] = list(itertools.chain.from_iterable(by_step))
        self.source_step = np.repeat(np.arange(len(self.steps)), _lengths(by_step))
        self.is_message: Flags = np.fromiter(
            map(isinstance, self.sources, itertools.repeat(Peer)), bool, len(self.sources)
        )
        self.messages = messages = self._match()
        self.pairs = self.rank[messages.sender] * self.size + self.rank[messages.receiver]
        """Of each message, the two ranks as one number."""

        in_lane = np.flatnonzero(self.lane[1:] == self.lane[:-1])
        waiter, lane, number = _table(self.column("after"), 2)
        own_lanes = lanes_by_rank[self.rank[waiter]]
        _require((lane >= 0) & (lane < own_lanes))
        lane += starts_of(lanes_by_rank)[self.rank[waiter]]
        _require((number >= 0) & (number < lengths[lane]))
        self.follows = (
            np.append(in_lane, starts_of(lengths)[lane] + number),
            np.append(in_lane + 1, waiter),
        )
        """Pairs of a step and one of its rank that comes after it."""
        self.order, self.round = self._sort()
        """An order in which the steps can run, and the longest chain of messages before each."""

    def column(self, field: str) -> list[Any]:
        return list(map(operator.itemgetter(Step._fields.index(field)), self.steps))

    def waits(self) -> tuple[Numbers, Numbers]:
        """Pairs of a step and one that waits for it: those of `messages`, then `follows`."""
        return (
            np.append(self.messages.sender, self.follows[0]),
            np.append(self.messages.receiver, self.follows[1]),
        )

    def _match(self) -> Messages:
        sender, *far = _table(self.column("to"), 3)
        sent = self._channels(sender, *far, outward=True)
        source = np.flatnonzero(self.is_message)
        peers: list[Any] = list(itertools.compress(self.sources, self.is_message.tolist()))
        receiver = self.source_step[source]
        received = self._channels(receiver, *_table([peers], 3)[1:], outward=False)
        by_sender, by_receiver = sent.argsort(kind="stable"), received.argsort(kind="stable")
        channels = sent[by_sender]
        _require(np.array_equal(channels, received[by_receiver]))
        follows_one = np.diff(channels, prepend=-1) == 0
        sender, receiver = sender[by_sender], receiver[by_receiver]
        _require(self.width[sender] == self.width[receiver])
        later = np.flatnonzero(follows_one)
        for steps in sender, receiver:
            _require(self.lane[steps[later]] == self.lane[steps[later - 1]])
            _require(steps[later] != steps[later - 1])
        numbers = channels % (AGREEMENT_CHANNEL + 1)
        return Messages(sender, receiver, source[by_receiver], numbers, follows_one)

    def _channels(
        self, step: Numbers, first: Numbers, channel: Numbers, move: Numbers, *, outward: bool
    ) -> Numbers:
        """One number for each sender, receiver and channel."""
        own, peer = self.rank[step], (first + self.turn[step] * move) % self.size
        _require((first >= 0) & (first < self.size) & (peer != own))
        _require((channel >= 0) & (channel <= AGREEMENT_CHANNEL))
        pair = own * self.size + peer if outward else peer * self.size + own
        numbers: Numbers = pair * (AGREEMENT_CHANNEL + 1) + channel
        return numbers

    def _sort(self) -> tuple[Numbers, Numbers]:
        messages, count = self.messages, len(self.steps)
        # A send waits for room, which the receive before it makes. That adds nothing to its round.
        later = np.flatnonzero(messages.follows_one)
        before, after = self.waits()
        gains = np.repeat([1, 0, -count], [len(messages.sender), len(self.follows[0]), len(later)])
        before = np.append(before, messages.receiver[later - 1])
        after = np.append(after, messages.sender[later])
        by_step, starts = grouped(before, count)
        waiters, gain = after[by_step].tolist(), gains[by_step].tolist()
        unmet = np.bincount(after, minlength=count)
        order, waits, rounds = np.flatnonzero(unmet == 0).tolist(), unmet.tolist(), [0] * count
        for step in order:  # The list grows as steps become ready.
            own = rounds[step]
            for edge in range(starts[step], starts[step + 1]):
                waiter = waiters[edge]
                if own + gain[edge] > rounds[waiter]:
                    rounds[waiter] = own + gain[edge]
                waits[waiter] -= 1
                if not waits[waiter]:
                    order.append(waiter)
        _require(len(order) == count)
        return np.array(order, np.int64), np.array(rounds, np.int64)


def pipeline_of(programs: Sequence[Program], graphs: Iterable[Graph]) -> Pipeline:
    scratch = np.array([program.lengths[Buffer.SCRATCH] for program in programs])
    span, held = 0.0, 0
    for graph in graphs:
        receiver = graph.messages.receiver
        received = np.bincount(graph.rank[receiver], graph.width[receiver], graph.size)
        span = max(span, _span(graph))
        held = max(held, int((scratch + received).max()))
    return Pipeline(round(span, 2), held)


def _span(graph: Graph) -> float:
    chunks, (before, after) = graph.width[graph.messages.sender], graph.waits()
    _, pair = np.unique(graph.pairs, return_inverse=True)
    shares = np.zeros(len(before))
    shares[: len(chunks)] = chunks / np.maximum(np.bincount(pair, chunks), 1)[pair]
    place = np.empty_like(graph.order)
    place[graph.order] = np.arange(len(place))
    in_order, lengths = place[before].argsort(), [0.0] * len(place)
    edges = (column[in_order].tolist() for column in (before, after, shares))
    for step, waiter, share in zip(*edges, strict=True):
        lengths[waiter] = max(lengths[waiter], lengths[step] + share)
    return max(lengths, default=0.0)


def starts_of(lengths: Numbers) -> Numbers:
    """Where each of several stretches begins, if they lie end to end."""
    return np.cumsum(lengths) - lengths


def places_in(lengths: Numbers) -> Numbers:
    """0 to n - 1 for each length n, end to end."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def grouped(keys: Numbers, count: int) -> tuple[Numbers, list[int]]:
    """The order that sorts keys below `count`, and the bounds of each key within it."""
    ends: list[int] = np.cumsum(np.bincount(keys, minlength=count)).tolist()
    return keys.argsort(kind="stable"), [0, *ends]


def _require(holds: Flags | bool) -> None:
    if not np.all(holds):
        raise ScheduleError("the programs do not fit each other")


def _lengths(lists: Sequence[Sequence[object]]) -> Numbers:
    return np.fromiter(map(len, lists), np.int64, len(lists))


def _table(lists: Sequence[Sequence[Sequence[int]]], fields: int) -> list[Numbers]:
    """For lists of tuples: the number of each tuple's list, and a column for each field."""
    flat = itertools.chain.from_iterable(itertools.chain.from_iterable(lists))
    columns = np.fromiter(flat, np.int64).reshape(-1, fields).T
    return [np.repeat(np.arange(len(lists)), _lengths(lists)), *columns]


def _unrolled(lanes: Sequence[Sequence[Any]]) -> tuple[list[Step], Numbers, Numbers]:
    """The steps, their turns, and how many each lane has."""
    steps: list[Step] = []
    repeats, ends = [], []
    for lane in lanes:
        if Repeat not in map(type, lane):
            steps += lane
        else:
            for item in lane:
                if isinstance(item, Repeat):
                    _require(item.times > 0 and len(item.steps) > 0)
                    repeats.append((len(steps), item.times, len(item.steps)))
                steps += item.steps * item.times if isinstance(item, Repeat) else (item,)
        ends.append(len(steps))
    first, times, body = np.array(repeats, np.int64).reshape(-1, 3).T
    places, turn = places_in(times * body), np.zeros(len(steps), np.int64)
    turn[np.repeat(first, times * body) + places] = places // np.repeat(body, times * body)
    return steps, turn, np.diff([0, *ends]).astype(np.int64)
