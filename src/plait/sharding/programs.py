"""One rank's program for a resharding. Its blocks are boxes of its arrays, or parts of boxes.

- direct: each rank takes a box straight from its holders.
- relayed: the ranks that need a box each take a part, reduce it if it has terms, and pass it on.
- spread: the ranks that hold a box, or its terms, each serve a part to all that need it.

Sending and receiving have a lane each, and all ranks take the boxes in one order, so no wait is
circular.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.schedule.steps import Buffer, Chunks, Peer, Program, Run, Step
from plait.sharding.overlay import Box, Overlay

METHODS = ("direct", "relayed", "spread")
ZERO_COPY = True
"""As in a `Proof`, for every method. A resharding has no form in place."""

_RELAY_CHANNEL = 1


class Block(NamedTuple):
    box: Box
    replica: int
    part: int
    elements: int


class Share(NamedTuple):
    """A rank's share of a plan. Its input and output are the listed blocks, one after another."""

    program: Program
    inputs: list[Block]
    outputs: list[Block]


def relays_of(givers: Sequence[int], takers: list[int]) -> list[int]:
    """The ranks that each take a part of a box first. With fewer than two takers there are none."""
    holding = set(givers)
    lacking = [rank for rank in takers if rank not in holding]
    if len(givers) == 1:
        return lacking if len(lacking) > 1 else []
    return [] if len(takers) < 2 else [rank for rank in takers if rank in holding] or takers


def share_of(overlay: Overlay, rank: int, size: int, method: str) -> Share:
    if method == "spread":
        return _Spreader(overlay, rank, size).share()
    return _Writer(overlay, rank, size, relays=method == "relayed").share()


def _lengths(elements: int, parts: int) -> list[int]:
    return [(part + 1) * elements // parts - part * elements // parts for part in range(parts)]


class _Writer:
    def __init__(self, overlay: Overlay, rank: int, size: int, relays: bool) -> None:
        self._overlay, self._rank, self._size, self._relays = overlay, rank, size, relays
        self._inputs: list[Block] = []
        self._outputs: list[Block] = []
        self._own: dict[tuple[int, ...], list[Chunks]] = {}
        """The input blocks of each box that this rank both holds and needs."""
        self._sent_by: dict[Chunks, int] = {}
        """The step that sends each input block."""
        self._sending: list[Step] = []
        self._taking: list[Step] = []
        self._relayed: list[Step] = []

    def share(self) -> Share:
        boxes, replica = self._overlay.given_by(self._rank)
        for box in boxes:
            if takers := self._overlay.takers(box, replica):
                self._give(box, replica, takers)
        boxes, replica = self._overlay.taken_by(self._rank)
        for box in boxes:
            self._take(box, replica)
        return self._share()

    def _share(self) -> Share:
        lanes = tuple(tuple(lane) for lane in (self._sending, self._taking, self._relayed) if lane)
        lengths = len(self._inputs), len(self._outputs), 0
        program = Program(self._rank, self._size, 1, lengths, (lanes,))
        return Share(program, self._inputs, self._outputs)

    def _blocks(self, buffer: Buffer, box: Box, replica: int, parts: int) -> list[Chunks]:
        blocks = self._outputs if buffer else self._inputs
        if parts == 1:
            blocks.append(Block(box, replica, 0, box.elements))
            return [(Run(buffer, len(blocks) - 1),)]
        blocks += (Block(box, replica, *each) for each in enumerate(_lengths(box.elements, parts)))
        return [(Run(buffer, number),) for number in range(len(blocks) - parts, len(blocks))]

    def _give(self, box: Box, replica: int, takers: list[int]) -> None:
        rank = self._rank
        relays = relays_of(self._overlay.givers(box, replica), takers) if self._relays else []
        blocks = self._blocks(Buffer.INPUT, box, replica, len(relays) or 1)
        if rank in takers:
            self._own[box.corner] = blocks
        for block, ranks in zip(blocks, [[relay] for relay in relays] or [takers], strict=True):
            if peers := tuple([Peer(other) for other in ranks if other != rank]):
                self._sent_by[block] = len(self._sending)
                self._sending.append(Step((block,), (), peers, block))

    def _take(self, box: Box, replica: int) -> None:
        rank, givers = self._rank, self._overlay.givers(box, replica)
        takers = self._overlay.takers(box, replica) if self._relays else []
        relays = relays_of(givers, takers) if self._relays else []
        own = self._own[box.corner] if rank in givers else []
        for part, block in enumerate(self._blocks(Buffer.OUTPUT, box, replica, len(relays) or 1)):
            if relays and relays[part] != rank and givers != [rank]:
                self._relayed.append(Step((Peer(relays[part], _RELAY_CHANNEL),), block, (), block))
                continue
            if givers == [rank] and (at := self._sent_by.get(own[part])) is not None:
                # One pass over the source both keeps and sends it.
                self._sending[at] = self._sending[at]._replace(into=block)
                continue
            sources = tuple([own[part] if giver == rank else Peer(giver) for giver in givers])
            waiting = [r for r in takers if r != rank and givers != [r]] if rank in relays else ()
            peers = tuple([Peer(other, _RELAY_CHANNEL) for other in waiting])
            self._taking.append(Step(sources, block, peers, block))


class _Spreader(_Writer):
    def __init__(self, overlay: Overlay, rank: int, size: int) -> None:
        super().__init__(overlay, rank, size, relays=False)
        self._served_by: dict[tuple[int, ...], int] = {}
        """The step that serves this rank's part of each box."""

    def share(self) -> Share:
        overlay, rank = self._overlay, self._rank
        boxes, replica = overlay.given_by(rank)
        for box in boxes:
            twins, givers = overlay.twins(replica), overlay.givers(box, replica)
            blocks = self._blocks(Buffer.INPUT, box, replica, overlay.holders)
            takers = (each for twin in twins for each in overlay.takers(box, twin))
            having = (
                {overlay.givers(box, twin)[0] for twin in twins} if len(givers) == 1 else {rank}
            )
            peers = tuple(Peer(taker, _RELAY_CHANNEL) for taker in takers if taker not in having)
            self._own[box.corner] = blocks
            for giver, block in zip(
                givers, blocks[twins.index(replica) * len(givers) :], strict=False
            ):
                if giver != rank:
                    self._sending.append(Step((block,), (), (Peer(giver),), block))
                    continue
                sources = tuple(block if each == rank else Peer(each) for each in givers)
                self._served_by[box.corner] = len(self._taking)
                self._taking.append(Step(sources, (), peers, block))
        boxes, replica = overlay.taken_by(rank)
        for box in boxes:
            self._take(box, replica)
        self._taking = [step for step in self._taking if step.into or step.to]
        return self._share()

    def _take(self, box: Box, replica: int) -> None:
        overlay = self._overlay
        relays = [
            (twin, each) for twin in overlay.twins(replica) for each in overlay.givers(box, twin)
        ]
        blocks = self._blocks(Buffer.OUTPUT, box, replica, len(relays))
        has_it = overlay.givers(box, replica) == [self._rank]
        for part, (block, (twin, relay)) in enumerate(zip(blocks, relays, strict=True)):
            if has_it and relay != self._rank:
                self._relayed.append(Step((self._own[box.corner][part],), block, (), block))
                continue
            self._outputs[block[0].first] = self._outputs[block[0].first]._replace(replica=twin)
            if relay == self._rank:
                at = self._served_by[box.corner]
                self._taking[at] = self._taking[at]._replace(into=block)
            else:
                self._relayed.append(Step((Peer(relay, _RELAY_CHANNEL),), block, (), block))
