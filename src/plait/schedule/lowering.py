"""Turns a timetable into programs. In each step a rank sends all, and then receives all.

What crosses a link in a step travels as one message. A channel buffers that, so the sends never
wait for a rank that is still sending, and a slot can be overwritten in the step that sends it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from plait.schedule.spans import runs_of
from plait.schedule.steps import CALLERS_BUFFERS, Buffer, Chunk, Chunks, Peer, Program, Step
from plait.schedule.timetable import Effect, Timetable

Messages = dict[Peer, list[int]]
"""The addresses for or from each peer. The channel is their `Effect`."""


def programs_of(timetable: Timetable) -> list[Program]:
    size = timetable.widths.size
    # For each rank, what it sends and receives in the first step, and in each that it has part in.
    turns = [defaultdict(_idle_turn, {0: _idle_turn()}) for _ in range(size)]
    for number, effects in enumerate(timetable.effects()):
        for (address, source, target), effect in sorted(effects):
            turns[source][number][0][Peer(target, int(effect))].append(address)
            turns[target][number][1][Peer(source, int(effect))].append(address)
    inputs, outputs = timetable.addresses(Buffer.INPUT), timetable.addresses(Buffer.OUTPUT)
    return [
        _Writer(timetable, rank, inputs[rank], outputs[rank]).program([*turns[rank].values()])
        for rank in range(size)
    ]


def _idle_turn() -> tuple[Messages, Messages]:
    return defaultdict(list), defaultdict(list)


class _Writer:
    def __init__(
        self, timetable: Timetable, rank: int, inputs: list[int], outputs: list[int]
    ) -> None:
        collective = timetable.collective
        self._rank, self._size, self._chunks = rank, timetable.widths.size, timetable.chunks
        self._lengths = [collective.blocks(b, self._size) * self._chunks for b in CALLERS_BUFFERS]
        self._measure = collective.per_rank[0] if collective.per_rank else Buffer.INPUT
        self._places = {address: Chunk(Buffer.INPUT, n) for n, address in enumerate(inputs)}
        self._outputs = {address: Chunk(Buffer.OUTPUT, n) for n, address in enumerate(outputs)}
        self._free: list[Chunk] = []
        self._scratch = 0
        self._steps: list[Step] = []

    def program(self, turns: list[tuple[Messages, Messages]]) -> Program:
        last_turn = {
            address: number
            for number, turn in enumerate(turns)
            for messages in turn
            for addresses in messages.values()
            for address in addresses
        }
        arriving = {a for _, received in turns for each in received.values() for a in each}
        kept = [a for a in self._outputs if a in self._places and a not in arriving]
        for number, (sent, received) in enumerate(turns):
            self._send(sent)
            if number == 0 and kept:  # while the first messages are on their way
                into = runs_of(self._outputs[address] for address in kept)
                self._steps.append(Step((self._runs(kept),), into, like=self._like(kept)))
            self._receive(received)
            for address in sorted({a for each in sent.values() for a in each}):
                if last_turn[address] == number and self._places[address].buffer == Buffer.SCRATCH:
                    self._free.append(self._places[address])
        lengths = self._lengths[0], self._lengths[1], self._scratch
        return Program(self._rank, self._size, self._chunks, lengths, ((tuple(self._steps),),))

    def _send(self, messages: Messages) -> None:
        readers: dict[tuple[int, ...], list[Peer]] = defaultdict(list)
        for peer in sorted(messages, key=lambda peer: (peer.rank - self._rank) % self._size):
            readers[tuple(messages[peer])].append(peer)
        for addresses, peers in readers.items():
            like = self._like(addresses)
            self._steps.append(Step((self._runs(addresses),), to=tuple(peers), like=like))

    def _receive(self, messages: Messages) -> None:
        def turn(peer: Peer) -> tuple[bool, int]:
            return peer.channel != Effect.REPLACES, (self._rank - peer.rank) % self._size

        for peer in sorted(messages, key=turn):
            addresses = messages[peer]
            sources: tuple[Chunks | Peer, ...] = (peer,)
            if peer.channel != Effect.REPLACES:
                own = self._runs(addresses)
                sources = (peer, own) if peer.channel == Effect.GOES_FIRST else (own, peer)
            for address in addresses:
                self._places[address] = self._home(address)
            self._steps.append(Step(sources, self._runs(addresses), like=self._like(addresses)))

    def _home(self, address: int) -> Chunk:
        if address in self._outputs:
            return self._outputs[address]
        if address in self._places and self._places[address].buffer == Buffer.SCRATCH:
            return self._places[address]
        if self._free:
            return self._free.pop()
        self._scratch += 1
        return Chunk(Buffer.SCRATCH, self._scratch - 1)

    def _runs(self, addresses: Iterable[int]) -> Chunks:
        return runs_of(self._places[address] for address in addresses)

    def _like(self, addresses: Iterable[int]) -> Chunks:
        length = self._lengths[self._measure]
        return runs_of(Chunk(self._measure, address % length) for address in addresses)
