"""Adasum as a collective: an allreduce whose result is one stated tree.

The operator is that of Maleki et al., "Scaling Distributed Training with Adaptive Summation", 2020.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import UsageError
from plait.schedule.collectives import Collective
from plait.schedule.steps import Action

OPERATORS = ("adasum", "ring_adasum", "sum_adasum", "avg_adasum")


class Fork(NamedTuple):
    how: Action
    branches: tuple[Tree, ...]


Tree = int | Fork
"""A number is that rank's input."""


class Adasum(Collective):
    """`members` has the ranks of each host. Plain Adasum takes no notice of them."""

    def __init__(self, op: str, members: Sequence[Sequence[int]]) -> None:
        if op not in OPERATORS:
            raise UsageError(f"unknown op {op!r}; choose from {', '.join(OPERATORS)}")
        super().__init__(op, reduces=True)
        self.keeps_scratch = True
        self.in_lockstep = True  # dot products are added up slice by slice
        self.size = sum(map(len, members))
        self.members = [[rank] for rank in range(self.size)] if op == "adasum" else members

    def __repr__(self) -> str:
        return f"Adasum({self.name!r}, {list(map(list, self.members))})"

    def check_group(self, size: int, root: int) -> None:
        if size != self.size:
            raise UsageError(f"this {self.name} is defined for {self.size} ranks, not {size}")

    def tree(self) -> Tree:
        """Neighbours pair up at each level, and an odd one out goes up unchanged."""
        level = [self._within(ranks) for ranks in self.members]
        while len(level) > 1:
            level = [functools.reduce(_pair, level[i : i + 2]) for i in range(0, len(level), 2)]
        return level[0]

    def _within(self, ranks: Sequence[Tree]) -> Tree:
        if self.name == "ring_adasum" or len(ranks) == 1:
            return functools.reduce(_pair, ranks)
        return Fork(Action.AVERAGE if self.name == "avg_adasum" else Action.REDUCE, tuple(ranks))


def _pair(first: Tree, second: Tree) -> Tree:
    return Fork(Action.BLEND, (first, second))
