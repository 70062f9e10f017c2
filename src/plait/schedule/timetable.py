"""A schedule in synchronous steps: which chunk crosses which link when.

This is the model of Cai et al., "Synthesizing Optimal Collective Algorithms", PPoPP 2021. Each
piece of the collective is cut into `chunks`, and chunk i of piece p has the address p * chunks + i.
A rank has one slot for each address. All sends of a step read the slots as they were before it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from plait.errors import ScheduleError
from plait.schedule.collectives import Collective
from plait.schedule.steps import Buffer
from plait.schedule.values import name_ranks
from plait.topology.widths import Widths


class Send(NamedTuple):
    address: int
    source: int
    target: int


class Beat(NamedTuple):
    """One synchronous step. In each of its rounds a link carries as many chunks as it is wide."""

    rounds: int
    sends: tuple[Send, ...]

    def pairs(self) -> Iterator[tuple[int, int]]:
        return (send[1:] for send in self.sends)


class Effect(enum.IntEnum):
    """What an arrival does to its slot. Lower ranks' data goes first, so that ranks' bits agree."""

    REPLACES = 0
    GOES_SECOND = 1
    GOES_FIRST = 2


class Timetable(NamedTuple):
    collective: Collective
    root: int
    chunks: int
    """In a block."""
    steps: tuple[Beat, ...]
    widths: Widths
    """The topology that it is written for."""

    @property
    def rounds(self) -> int:
        return sum(step.rounds for step in self.steps)

    @property
    def sends(self) -> int:
        return sum(len(step.sends) for step in self.steps)

    def addresses(self, buffer: Buffer) -> list[list[int]]:
        """What each rank's input or output holds, in order."""
        layout = self.collective.layout(buffer, self.widths.size, self.root)
        parts = range(self.chunks)
        return [[piece * self.chunks + part for piece in own for part in parts] for own in layout]

    def effects(self) -> list[list[tuple[Send, Effect]]]:
        """Of each step's sends, but for those that bring nothing new."""
        reduces, size = self.collective.reduces, self.widths.size
        count = len(self.collective.pieces(size, self.root)) * self.chunks
        held = [
            dict.fromkeys(own, 1 << rank if reduces else 1)
            for rank, own in enumerate(self.addresses(Buffer.INPUT))
        ]
        steps = []
        for number, step in enumerate(self.steps):
            carried = []
            for send in step.sends:
                if not 0 <= send.address < count:
                    fault = f"the collective has {count} address{'es' * (count != 1)}"
                elif not (0 <= send.source < size and 0 <= send.target < size):
                    fault = f"the ranks are 0 to {size - 1}"
                elif bits := held[send.source].get(send.address):
                    carried.append((send, bits))
                    continue
                else:
                    fault = f"rank {send.source} does not hold it yet"
                raise _fault(number, send, fault)
            effects = []
            # With the fullest first, only a slot's first arrival can replace what it holds.
            for send, bits in sorted(carried, key=lambda pair: -pair[1].bit_count()):
                own = held[send.target].get(send.address, 0)
                if not bits & ~own:
                    continue
                if not own & ~bits:
                    effects.append((send, Effect.REPLACES))
                elif own & bits:
                    raise _fault(number, send, f"that counts {name_ranks(own & bits)} twice")
                else:
                    is_lower = bits & -bits < own & -own
                    effects.append((send, Effect.GOES_FIRST if is_lower else Effect.GOES_SECOND))
                held[send.target][send.address] = own | bits
            steps.append(effects)
        return steps

    def pruned(self) -> Timetable:
        """Without the sends that no output depends on."""
        needed = [set(own) for own in self.addresses(Buffer.OUTPUT)]
        steps = []
        for step, effects in zip(self.steps[::-1], self.effects()[::-1], strict=True):
            useful = [(s, effect) for s, effect in effects if s.address in needed[s.target]]
            for send in (send for send, effect in useful if effect == Effect.REPLACES):
                needed[send.target].remove(send.address)
            for send, _ in useful:
                needed[send.source].add(send.address)
            steps.append(Beat(step.rounds, tuple(sorted(send for send, _ in useful))))
        return self._replace(steps=tuple(steps[::-1]))

    def check_capacity(self) -> None:
        """Raises `ScheduleError` if a step asks more of a link or a switch than its rounds give."""
        widths = self.widths
        for number, step in enumerate(self.steps):
            for send in (send for send in step.sends if send[1:] not in widths.links):
                raise _fault(number, send, f"{widths.name} has no such link")
            for at, load in widths.loads(step.pairs()).items():
                name, width = widths.limits[at]
                if load > width * step.rounds:
                    raise ScheduleError(
                        f"step {number} sends {load} chunks through {name}, which carries "
                        f"{width * step.rounds} in {step.rounds} round{'s' * (step.rounds != 1)}"
                    )


def _fault(step: int, send: Send, cause: str) -> ScheduleError:
    return ScheduleError(
        f"step {step} sends address {send.address} from rank {send.source} "
        f"to rank {send.target}, but {cause}"
    )
