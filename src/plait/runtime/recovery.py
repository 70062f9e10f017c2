"""How the survivors of a death agree on who they are.

Each rank greets all others twice, and believes in those that it hears from. The first round lasts
until the slowest survivor comes; the second finds who died meanwhile. Then each rank in turn tells
the higher ones its belief, and they adopt it. The lowest rank that lives through its turn thereby
gives all survivors the same one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from plait import _engine
from plait.calls.dispatch import Dispatcher
from plait.calls.operands import Operand
from plait.errors import PeerError, Timeout

_FIRST_GREETING, _SECOND_GREETING, _BELIEF = range(3)
_CLOSED = ("closed", "closed_during_call")


class Survivors:
    """Sends and receives on a communicator of its own, where a death fails one message alone."""

    def __init__(
        self,
        communicator: _engine.Communicator,
        calls: Dispatcher,
        rank: int,
        size: int,
        patience: float,
    ) -> None:
        self._communicator = communicator
        self._calls = calls
        self._rank = rank
        self._size = size
        self._patience = patience
        self._sends: list[_engine.Operation] = []

    def agree(self) -> list[int]:
        others: Iterable[int] = (rank for rank in range(self._size) if rank != self._rank)
        others = self._greet(others, _FIRST_GREETING, self._patience)
        # From here on a rank may be late by as long as it has itself waited for a silent one.
        others = self._greet(others, _SECOND_GREETING, 2 * self._patience + 1)
        belief = np.zeros(self._size, bool)
        belief[[self._rank, *others]] = True
        for lower in (rank for rank in others if rank < self._rank):
            told = np.empty_like(belief)
            if self._heard(
                lower, self._start("recv", told, lower, _BELIEF, 3 * self._patience + 2)
            ):
                belief = told
        for higher in (rank for rank in others if rank > self._rank):
            self._sends.append(self._start("send", belief, higher, _BELIEF, self._patience))
        for send in self._sends:
            with contextlib.suppress(PeerError, Timeout):
                send.wait(None)
        if not belief[self._rank]:
            raise self._left_out()
        return [rank for rank in range(self._size) if belief[rank]]

    def _greet(self, ranks: Iterable[int], tag: int, patience: float) -> list[int]:
        nothing = np.empty(0, bool)
        greetings = {rank: self._start("recv", nothing, rank, tag, patience) for rank in ranks}
        self._sends += (self._start("send", nothing, rank, tag, patience) for rank in greetings)
        return [rank for rank, greeting in greetings.items() if self._heard(rank, greeting)]

    def _start(
        self, kind: str, data: object, peer: int, tag: int, patience: float
    ) -> _engine.Operation:
        operand = Operand(data, "x", writable=kind == "recv")
        operation = self._calls.transfer(kind, operand, peer, tag, patience, is_async=True)
        operation.start_timeout()
        return operation

    def _heard(self, rank: int, receive: _engine.Operation) -> bool:
        try:
            return receive.wait(None)
        except Timeout:
            return False
        except PeerError as error:
            if error._cause == "corrupt":  # both ends of the link live
                raise
            if error._cause in _CLOSED and rank not in self._communicator.departed():
                raise self._left_out() from None
            return False

    def _left_out(self) -> PeerError:
        message = f"rank {self._rank} came too late: the others have shrunk the group without it"
        return PeerError(message, [self._rank])
