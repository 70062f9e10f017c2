"""The collectives in which only each sender and its receiver know what passes between them.

Each is one uneven alltoall of bytes. So none has to wait for the counts, and a rank that sends
nothing need not know the type. The engine checks that the ranks' balances add up to zero. The price
is a frame between every pair of ranks, which shows with hundreds of them.
"""

from __future__ import annotations

from typing import Any

from plait import _engine
from plait.calls.blocks import Blocks
from plait.calls.dtypes import engine_dtype
from plait.calls.operands import Operand
from plait.mpi.constants import ERR_COUNT
from plait.mpi.errors import invalid
from plait.mpi.regions import Parts
from plait.runtime.group import Group
from plait.runtime.member import _NO_OP


def _lengths(parts: Parts) -> list[int]:
    item = parts.region.element.itemsize
    return [count * item for count in parts.counts]


def exchange(group: Group, name: str, sent: Parts, received: Parts, async_op: bool) -> Any:
    rank, given, taken = group.rank, _lengths(sent), _lengths(received)
    if given[rank] != taken[rank]:
        raise invalid(
            ERR_COUNT, f"rank {rank} sends itself {given[rank]} bytes, but expects {taken[rank]}"
        )
    source = Operand(sent.region.as_bytes().data, "sendbuf", writable=False)
    target = Operand(received.region.as_bytes().data, "recvbuf", writable=True)
    blocks = Blocks(source, target, 0)
    blocks.lengths = given, taken
    given_types, taken_types = (list(map(engine_dtype, each.elements)) for each in (sent, received))
    blocks.detail, blocks.detail_hash, blocks.balance = _engine.mpi_exchange_terms(
        name, rank, given, given_types, taken, taken_types
    )
    return group._run("alltoall", blocks, _NO_OP, 0, None, None, async_op)
