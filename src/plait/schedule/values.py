"""Symbolic values: expression trees over the ranks' input chunks."""

from __future__ import annotations

from plait.errors import ScheduleError
from plait.schedule.collectives import Collective
from plait.schedule.steps import Action, Buffer, Chunk


class Value:
    """An input chunk, or a reduction of values in order. Equal trees are one object."""

    __slots__ = ("count", "how", "index", "number", "operands", "ranks")

    def __init__(
        self,
        ranks: int,
        number: int,
        index: int,
        count: tuple[int, ...],
        operands: tuple[Value, ...] = (),
        how: Action = Action.REDUCE,
    ) -> None:
        self.ranks = ranks
        """A bit for each rank that contributes."""
        self.number = number
        """The input chunk that each of them gives."""
        self.index = index
        """Its place within its block, which fixes its length in an even call."""
        self.count = count
        """The count that fixes its block's length in an uneven call."""
        self.operands = operands
        self.how = how

    def __str__(self) -> str:
        return f"input chunk {self.number} of {name_ranks(self.ranks)}"


class Values:
    """Makes each tree once, so that the same object means the same bits.

    Operators are taken to be neither associative nor commutative: rounding breaks the first, and
    signed zeros and NaN payloads the second.
    """

    def __init__(self, collective: Collective, chunks: int) -> None:
        self._collective = collective
        self._chunks = chunks
        self._inputs: dict[tuple[int, int], Value] = {}
        self._reductions: dict[tuple[tuple[Value, ...], Action], Value] = {}

    def length_of(self, rank: int, chunk: Chunk) -> tuple[int, tuple[int, ...]]:
        """The `Value.index` and `Value.count` of what fits a chunk of input or output."""
        block, index = divmod(chunk.number, self._chunks)
        return index, self._collective.count_of(chunk.buffer, rank, block)

    def input(self, rank: int, number: int) -> Value:
        index, count = self.length_of(rank, Chunk(Buffer.INPUT, number))
        rank, block = self._collective.given(rank, number // self._chunks)
        number = block * self._chunks + index
        if (rank, number) not in self._inputs:
            self._inputs[rank, number] = Value(1 << rank, number, index, count)
        return self._inputs[rank, number]

    def reduce(self, operands: tuple[Value, ...], how: Action = Action.REDUCE) -> Value:
        if (operands, how) in self._reductions:
            return self._reductions[operands, how]
        first = operands[0]
        if not self._collective.reduces:
            raise ScheduleError(f"reduces {first}, but {self._collective.name} has no operator")
        ranks = 0
        for operand in operands:
            if operand.number != first.number:
                raise ScheduleError(f"reduces {first} with {operand}")
            if doubled := ranks & operand.ranks:
                raise ScheduleError(
                    f"counts input chunk {first.number} of {name_ranks(doubled)} twice"
                )
            ranks |= operand.ranks
        value = Value(ranks, first.number, first.index, first.count, operands, how)
        self._reductions[operands, how] = value
        return value


def name_ranks(bits: int) -> str:
    ranks = [str(rank) for rank in range(bits.bit_length()) if bits >> rank & 1]
    if len(ranks) > 8:
        return f"ranks {', '.join(ranks[:6])} and {len(ranks) - 6} more"
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(ranks)}"
