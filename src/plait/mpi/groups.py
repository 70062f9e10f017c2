"""`Group`: an ordered set of the job's ranks, with no means to communicate."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Self

from plait.mpi import context
from plait.mpi.constants import (
    ERR_GROUP,
    ERR_RANK,
    IDENT,
    PROC_NULL,
    SIMILAR,
    UNDEFINED,
    UNEQUAL,
)
from plait.mpi.errors import invalid
from plait.mpi.handles import PREDEFINED, Reference

_NOBODY: list[int] = []


class Group(Reference[list[int]]):
    __slots__ = ()
    _ERROR_CLASS = ERR_GROUP

    @classmethod
    def _with(cls, members: Iterable[int]) -> Self:
        return cls._of(list(members) or _NOBODY)

    def Free(self) -> None:
        if self is PREDEFINED["GROUP_EMPTY"] or self._live is not _NOBODY:
            super().Free()
        self._refer_to(None)

    def Get_size(self) -> int:
        return len(self._live)

    def Get_rank(self) -> int:
        own = context.world().rank
        return self._live.index(own) if own in self._live else UNDEFINED

    size = property(Get_size)
    rank = property(Get_rank)

    def _members(self, ranks: Iterable[int]) -> list[int]:
        chosen, members = [operator.index(rank) for rank in ranks], self._live
        if not all(0 <= rank < len(members) for rank in chosen) or len(set(chosen)) < len(chosen):
            raise invalid(ERR_RANK, f"{chosen} are not distinct ranks of a group of {len(members)}")
        return [members[rank] for rank in chosen]

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: Group | None = None
    ) -> list[int]:
        others = range(context.world().size) if group is None else group._live
        places = {member: rank for rank, member in enumerate(others)}
        return [
            rank if rank == PROC_NULL else places.get(self._members([rank])[0], UNDEFINED)
            for rank in (range(self.size) if ranks is None else ranks)
        ]

    def Compare(self, group: Group) -> int:
        own, other = self._live, group._live
        return IDENT if own == other else SIMILAR if set(own) == set(other) else UNEQUAL

    def Dup(self) -> Self:
        return self._with(self._live)

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        return cls._with(dict.fromkeys(group1._live + group2._live))

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        return cls._with(filter(set(group2._live).__contains__, group1._live))

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        others = set(group2._live)
        return cls._with(member for member in group1._live if member not in others)

    Intersect = Intersection

    def Incl(self, ranks: Iterable[int]) -> Self:
        return self._with(self._members(ranks))

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Iterable[Sequence[int]]) -> Self:
        return self.Incl(_expanded(ranks))

    def Range_excl(self, ranks: Iterable[Sequence[int]]) -> Self:
        return self.Excl(_expanded(ranks))


def _expanded(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [
        rank
        for first, last, stride in ranges
        for rank in range(first, last + (1 if stride > 0 else -1), stride)
    ]


GROUP_NULL = Group._predefined("GROUP_NULL", None)
GROUP_EMPTY = Group._predefined("GROUP_EMPTY", _NOBODY)
