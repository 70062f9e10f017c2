"""What one dimension of a mesh does to an array. The meanings are PyTorch's."""

from __future__ import annotations

import re
from dataclasses import dataclass

from plait.errors import UsageError

OPS = ("sum", "avg", "min", "max", "product", "band", "bor", "bxor")


@dataclass(frozen=True)
class Replicate:
    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Shard:
    """Of n elements on p ranks, each takes the next ceil(n / p): 5 on 4 is 2, 2, 1, 0."""

    dim: int

    def __str__(self) -> str:
        return f"S{self.dim}"


@dataclass(frozen=True)
class StridedShard:
    """Cut into `split_factor` pieces, and take a shard of each."""

    dim: int
    split_factor: int

    def __post_init__(self) -> None:
        if not 1 <= self.split_factor <= 1 << 16:
            raise UsageError(f"a split factor is from 1 to 65536, not {self.split_factor}")

    def __str__(self) -> str:
        return f"SS{self.dim}/{self.split_factor}"


@dataclass(frozen=True)
class Partial:
    """Each rank holds a term, and the array is their reduction.

    The ops are sum, avg, min, max, product, band, bor and bxor. Only sum and avg mix in one layout.
    A resharding can keep a Partial only on the same mesh, with the same op.
    """

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise UsageError(f"unknown op {self.op!r} of a Partial; choose from {', '.join(OPS)}")

    def __str__(self) -> str:
        return f"P:{self.op}"


Placement = Replicate | Shard | StridedShard | Partial


def placement_of(given: object) -> Placement:
    """From one of these, from its text, or from PyTorch's."""
    if isinstance(given, Placement):
        return given
    if not isinstance(given, str):
        return placement_of(_torchs_text(given))
    text = given.strip()
    if text.upper() == "R":
        return Replicate()
    if found := re.fullmatch(r"P(?:\s*:\s*(\w+))?", text, re.IGNORECASE):
        op = (found[1] or "sum").lower()
        return Partial("product" if op == "prod" else op)
    if found := re.fullmatch(r"S(-?[0-9]{1,2})", text, re.IGNORECASE):
        return Shard(int(found[1]))
    if found := re.fullmatch(r"SS(-?[0-9]{1,2})/([0-9]{1,9})", text, re.IGNORECASE):
        return StridedShard(int(found[1]), int(found[2]))
    raise UsageError(f"{given!r} is no placement; expected R, S<dim>, P:<op> or SS<dim>/<factor>")


def _torchs_text(given: object) -> str:
    # A subclass of Partial, such as the one for norms, reduces in a way of its own.
    texts = {
        "Replicate": "R",
        "Shard": "S{0.dim}",
        "_StridedShard": "SS{0.dim}/{0.split_factor}",
        "Partial": "P:{0.reduce_op}",
    }
    if type(given).__name__ not in texts:
        raise UsageError(f"{given!r} is no placement that plait knows")
    return texts[type(given).__name__].format(given)
