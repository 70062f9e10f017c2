"""What MSCCL's XML holds, and what each runtime can load."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from plait.errors import UsageError
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import Buffer, Chunk, Position


class Kind(NamedTuple):
    """A step's operands are, in order: the message, `dst` if it accumulates, and `src`."""

    receives: bool = False
    reads: bool = False
    stores: bool = False
    sends: bool = False
    accumulates: bool = False


KINDS = {
    "s": Kind(reads=True, sends=True),
    "r": Kind(receives=True, stores=True),
    "rcs": Kind(receives=True, stores=True, sends=True),
    "rrs": Kind(receives=True, reads=True, sends=True),
    "rrc": Kind(receives=True, reads=True, stores=True),
    "rrcs": Kind(receives=True, reads=True, stores=True, sends=True),
    "cpy": Kind(reads=True, stores=True),
    "re": Kind(reads=True, stores=True, accumulates=True),
    "nop": Kind(),
}

NOWHERE = Chunk(Buffer.INPUT, -1)
NOBODY = -1
NO_LIMIT = 1 << 62
MAX_CHANNELS = 32
MAX_PEERS = 32  # that a rank sends to on one channel, and that it receives from
MAX_ELEMENTS = 4095  # the parser has 4,096 slots, and reads each closing tag into a free one
MESSAGE_BYTES = {"Simple": 1 << 19, "LL": 1 << 15, "LL128": 1 << 19}
"""For each protocol, a lower bound on the longest message. Longer steps are cut."""


class Operation(NamedTuple):
    kind: str
    source: Chunk = NOWHERE
    target: Chunk = NOWHERE
    length: int = 1
    after: Position | None = None
    """A threadblock of the same rank, and its step."""


class Threadblock(NamedTuple):
    send: int
    receive: int
    channel: int
    operations: list[Operation]


class Gpu(NamedTuple):
    lengths: tuple[int, int, int]
    """Chunks in each `Buffer`."""
    threadblocks: list[Threadblock]


class Document(NamedTuple):
    name: str
    collective: str
    """As plait calls it."""
    length: int
    """Chunks in the larger of input and output."""
    gpus: list[Gpu]
    in_place: bool
    out_of_place: bool
    protocol: str = "Simple"
    least_bytes: int = 0
    most_bytes: int | None = None
    threads: int | None = None


class Runtime(NamedTuple):
    name: str
    collectives: dict[str, str]
    """What it calls those that it knows."""
    steps: int
    threadblocks: int
    serves_both_placements: bool
    reserves_scratch: bool
    """Whether it allocates, as it starts, the scratch for the largest call that a file serves."""


_COMMON = {name: name for name in ("allreduce", "allgather", "alltoall", "reduce", "broadcast")}
_AS_CUSTOM = dict.fromkeys(("gather", "scatter", "scan", "custom", "custom_reduce"), "custom")
MSCCL = Runtime(
    "MSCCL", _COMMON | {"reduce_scatter": "reduce_scatter"} | _AS_CUSTOM, 256, 216, False, True
)
RCCL = Runtime(
    "RCCL",
    _COMMON | {"reduce_scatter": "reducescatter", "gather": "gather", "scatter": "scatter"},
    64,
    64,
    True,
    False,
)


def title_of(collective: str, size: int, root: int) -> str:
    """msccl-tools' name for a collective. It is all that tells `coll="custom"` files apart."""
    is_rooted = collective in COLLECTIVES and COLLECTIVES[collective].rooted
    return f"{collective.title().replace('_', '')}(n={size}{f',root={root}' * is_rooted})"


def collective_in(title: str) -> str | None:
    found = re.match(r"(Broadcast|Reduce|Gather|Scatter|Scan)\(", title)
    return found[1].lower() if found else None


def check_limits(document: Document, runtime: Runtime) -> None:
    if document.collective not in runtime.collectives:
        raise UsageError(f"{runtime.name} has no {document.collective}")
    if len(document.gpus) > 1024:
        raise UsageError(f"{runtime.name} allows 1024 ranks, not {len(document.gpus)}")
    for rank, gpu in enumerate(document.gpus):
        for count, limit, what in _demands(gpu, len(document.gpus), runtime):
            if count > limit:
                raise UsageError(
                    f"{runtime.name} allows {limit} {what}, and rank {rank} needs {count}"
                )


def _demands(gpu: Gpu, size: int, runtime: Runtime) -> Iterator[tuple[int, int, str]]:
    blocks = gpu.threadblocks
    operations = [each for block in blocks for each in block.operations]
    yield len(blocks), runtime.threadblocks, "threadblocks a rank"
    for block in blocks:
        yield len(block.operations), runtime.steps, "steps a threadblock"
        yield block.channel + 1, MAX_CHANNELS, "channels"
    for way, peers in (
        ("sending", [b.send for b in blocks]),
        ("receiving", [b.receive for b in blocks]),
    ):
        channels = Counter(
            b.channel for b, peer in zip(blocks, peers, strict=True) if peer != NOBODY
        )
        yield max(channels.values(), default=0), MAX_PEERS, f"{way} threadblocks a channel"
    yield max(gpu.lengths), 1 << 15, "chunks a buffer"
    yield max((each.length for each in operations), default=0), 71, "chunks a step"
    awaited = (each.after.lane + 1 for each in operations if each.after)
    yield max(awaited, default=0), 128, "threadblocks that steps wait for"
    yield 1 + size + len(blocks) + len(operations), MAX_ELEMENTS, "XML elements a rank"
