"""Changes that leave a document's steps as they are, and that a runtime needs to run them."""

from __future__ import annotations

import itertools

from plait.errors import UsageError
from plait.formats.msccl.threadblocks import (
    KINDS,
    NOBODY,
    Document,
    Gpu,
    Runtime,
    Threadblock,
)
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import CALLERS_BUFFERS, Buffer

_ALL_SIZES = 1 << 40  # MSCCL's own default would stop at 128 MiB
# In a chunk of over 65,536 slices, a step that waits for another never wakes.
_MAX_CHUNK_BYTES = {"Simple": 1 << 37, "LL": 1 << 31, "LL128": 1 << 35}
_RESERVED_BYTES = 1 << 30
_MAX_RESERVED_BYTES = 1 << 34  # a range that needs more scratch was meant as no limit
_WARP = 32


def fitted(document: Document, runtime: Runtime) -> Document:
    return document._replace(
        gpus=[_gpu(gpu, document, runtime) for gpu in document.gpus],
        most_bytes=_most_bytes(document, runtime),
        threads=_threads(document),
    )


def _gpu(gpu: Gpu, document: Document, runtime: Runtime) -> Gpu:
    """With the lengths that the loader expects, and a threadblock, or no kernel would start."""
    blocks = list(map(_without_idle_peers, gpu.threadblocks))
    steps = (each for block in blocks for each in block.operations)
    used = {p.buffer for each in steps for p in (each.source, each.target) if p.number >= 0}
    is_custom = runtime.collectives[document.collective] == "custom"
    per_rank = () if is_custom else COLLECTIVES[document.collective].per_rank

    def length(buffer: Buffer) -> int:
        if not gpu.lengths[buffer] and buffer not in used:
            return 0
        is_a_share = per_rank and buffer not in per_rank
        return document.length // (len(document.gpus) if is_a_share else 1)

    inputs, outputs = map(length, CALLERS_BUFFERS)
    lengths = inputs, outputs, gpu.lengths[Buffer.SCRATCH]
    return Gpu(lengths, blocks or [Threadblock(NOBODY, NOBODY, 0, [])])


def _without_idle_peers(block: Threadblock) -> Threadblock:
    """The runtimes connect to every peer that is named, and wait for it to do the same."""
    kinds = [KINDS[each.kind] for each in block.operations]
    return block._replace(
        send=block.send if any(kind.sends for kind in kinds) else NOBODY,
        receive=block.receive if any(kind.receives for kind in kinds) else NOBODY,
    )


def _most_bytes(document: Document, runtime: Runtime) -> int:
    given = document.most_bytes or _ALL_SIZES
    most = min(given, _ALL_SIZES, document.length * _MAX_CHUNK_BYTES[document.protocol])
    scratch = max(gpu.lengths[Buffer.SCRATCH] for gpu in document.gpus)
    is_open = given >= _ALL_SIZES or given * scratch > _MAX_RESERVED_BYTES * document.length
    if runtime.reserves_scratch and scratch and is_open:
        most = min(most, _RESERVED_BYTES * document.length // scratch)
    if document.least_bytes > most:
        raise UsageError(
            f"minBytes is {document.least_bytes}, "
            f"but {runtime.name} could use the file only up to {most} bytes"
        )
    return most


def _threads(document: Document) -> int | None:
    """The file's wish, unless MSCCL fails on it. Each of a step's waits takes a thread."""
    threads = document.threads
    if (
        not threads
        or threads % _WARP
        or (document.protocol == "Simple" and threads.bit_count() > 1)
    ):
        return None
    blocks = (block for gpu in document.gpus for block in gpu.threadblocks)
    runs = (run for b in blocks for run in itertools.groupby(o.kind for o in b.operations))
    nops = max((len(list(run)) for kind, run in runs if kind == "nop"), default=0)
    return threads if nops < threads else None
