"""A collective that a user defines by what holds before and after it."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from plait.errors import UsageError
from plait.schedule.collectives import Collective, Piece, bits_of
from plait.schedule.steps import Buffer


class Custom(Collective):
    """For each piece of data, `pieces` has the ranks that hold it before and that must after.

    A rank's input is the pieces that it holds before, in order, and its output those that it holds
    after. All pieces have one length. The ranks that hold a piece before must hold equal copies,
    unless the collective `reduces`: then the piece is their reduction.

    In `Group.custom`, a rank that holds no piece before passes None and `out`.
    """

    def __init__(
        self,
        size: int,
        pieces: Iterable[tuple[Iterable[int], Iterable[int]]],
        *,
        reduces: bool = False,
    ) -> None:
        super().__init__("custom_reduce" if reduces else "custom", reduces=reduces)
        self.has_in_place_form = False
        self.size = size
        try:
            self._pieces = [
                Piece(frozenset(map(operator.index, before)), frozenset(map(operator.index, after)))
                for before, after in pieces
            ]
        except (TypeError, ValueError) as error:
            raise UsageError(f"a piece is two lists of ranks, before and after: {error}") from None
        if not self._pieces:
            raise UsageError("a collective has at least one piece")
        for number, (before, after) in enumerate(self._pieces):
            if not before or not after:
                raise UsageError(f"piece {number} needs a rank before and a rank after")
            for rank in (rank for rank in before | after if not 0 <= rank < size):
                raise UsageError(f"piece {number}: {rank} is not one of the ranks 0 to {size - 1}")
        self._held = [self.layout(buffer, size, 0) for buffer in (Buffer.INPUT, Buffer.OUTPUT)]
        self._blocks = [max(map(len, by_rank)) for by_rank in self._held]

    def __repr__(self) -> str:
        pieces = [(sorted(before), sorted(after)) for before, after in self._pieces]
        return f"Custom({self.size}, {pieces}, reduces={self.reduces})"

    def check_group(self, size: int, root: int) -> None:
        if size != self.size:
            raise UsageError(f"the collective is defined for {self.size} ranks, not {size}")

    def pieces(self, size: int, root: int) -> list[Piece]:
        return self._pieces

    def blocks(self, buffer: Buffer, size: int) -> int:
        return self._blocks[buffer]

    def held(self, buffer: Buffer, rank: int, size: int, root: int) -> int:
        return len(self._held[buffer][rank])

    def given(self, rank: int, block: int) -> tuple[int, int]:
        number = self._held[Buffer.INPUT][rank][block]
        return rank if self.reduces else min(self._pieces[number].before), number

    def origin(self, rank: int, block: int, size: int, root: int) -> tuple[int, int]:
        number = self._held[Buffer.OUTPUT][rank][block]
        before = self._pieces[number].before
        return bits_of(before if self.reduces else [min(before)]), number
