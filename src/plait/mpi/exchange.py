"""The collectives in which only each sender and its receiver know what passes between them.

Each is one uneven alltoall of bytes. So none has to wait for the counts, and a rank that sends
nothing need not know the type. The engine checks that the ranks' balances add up to zero.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np

from plait import _engine
from plait.calls.blocks import Blocks
from plait.calls.operands import Operand
from plait.mpi.constants import ERR_COUNT
from plait.mpi.errors import invalid
from plait.mpi.layouts import RAW
from plait.mpi.regions import Parts
from plait.runtime.group import Group
from plait.runtime.member import _NO_OP

_MAX_LISTED = 16


@functools.cache
def _described(element: np.dtype[Any]) -> tuple[str, int]:
    name = "bytes" if element == RAW else str(element)
    return name, zlib.crc32(name.encode())


class _Side:
    """What a rank sends, or what it receives."""

    def __init__(self, parts: Parts, rank: int, *, sends: bool) -> None:
        item = parts.region.element.itemsize
        self.lengths = [count * item for count in parts.counts]
        self.operand = Operand(
            parts.region.as_bytes().data, "sendbuf" if sends else "recvbuf", writable=not sends
        )
        self.types = 0
        listed = []
        for peer, (length, element) in enumerate(zip(self.lengths, parts.elements, strict=True)):
            if length:
                name, code = _described(element)
                self.types += hash((rank, peer, code) if sends else (peer, rank, code))
                listed.append(f"{peer}: {length // element.itemsize} {name}")
        self.text = ", ".join(listed[:_MAX_LISTED]) + ", ..." * (len(listed) > _MAX_LISTED)


def exchange(group: Group, name: str, sent: Parts, received: Parts, async_op: bool) -> Any:
    rank = group.rank
    source, target = _Side(sent, rank, sends=True), _Side(received, rank, sends=False)
    if source.lengths[rank] != target.lengths[rank]:
        raise invalid(
            ERR_COUNT,
            f"rank {rank} sends itself {source.lengths[rank]} bytes, "
            f"but expects {target.lengths[rank]}",
        )
    blocks = Blocks(source.operand, target.operand, 0)
    blocks.lengths = source.lengths, target.lengths
    *_, balance = _engine.exchange_terms(rank, *blocks.lengths)
    blocks.balance = (balance + source.types - target.types) % (1 << 32)
    blocks.detail = f"for {name}, to ranks {{{source.text}}}, from ranks {{{target.text}}}"
    blocks.detail_hash = zlib.crc32(name.encode())
    return group._run("alltoall", blocks, _NO_OP, 0, None, None, async_op)
