"""plait's file for a collective of the user's own. docs/files.md describes it."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from plait.formats import files
from plait.formats.format import Format
from plait.schedule import Custom
from plait.schedule.collectives import Collective
from plait.topology.widths import MAX_RANKS

FORMAT = "plait-collective"


class _Piece(Struct, forbid_unknown_fields=True):
    before: list[int]
    after: list[int]


class Definition(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    ranks: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    reduces: bool = False
    pieces: list[_Piece]

    @classmethod
    def of(cls, custom: Custom) -> Definition:
        pieces = [_Piece(sorted(a), sorted(b)) for a, b in custom.pieces(custom.size, 0)]
        return cls(ranks=custom.size, reduces=custom.reduces, pieces=pieces)

    def custom(self) -> Custom:
        return Custom(self.ranks, ((p.before, p.after) for p in self.pieces), reduces=self.reduces)


class _File(Definition):
    format: str
    version: int


def read_collective(text: str, stem: str) -> tuple[Collective, int]:
    return files.decode(text, FORMAT, _File).custom(), 0


FORMATS = (Format("a collective of plait's", FORMAT, collective=read_collective),)
