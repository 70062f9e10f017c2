"""The time of the memory traffic that a collective cannot avoid, taken from a plain copy."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from plait.bench.libraries import Library
from plait.bench.plan import COLLECTIVES
from plait.runtime.settings import resolve

SMALLEST_BYTES = 1 << 20  # below it, latency is the limit
_SAMPLES = 7
_SHIFT_BYTES = 1024


def traffic(op: str, nbytes: int, ranks: int) -> int:
    """The bytes that all ranks together must read and write, for a whole vector of `nbytes`."""
    read, written = {
        "allreduce": (ranks, ranks),
        "allgather": (1, ranks),
        "reduce_scatter": (ranks, 1),
        "broadcast": (1, ranks - 1),
        "alltoall": (ranks, ranks),
        "reduce": (ranks, 1),
        "gather": (1, 1),
        "scatter": (1, 1),
        "scan": (ranks, ranks - 1),
    }[op]
    return (read + written) * nbytes


def measure_us(library: Library, op: str, nbytes: int) -> float | None:
    """All ranks call it, and copy equal shares at once. None where memory is not the limit."""
    if nbytes < SMALLEST_BYTES or library.size == 1:
        return None
    length = traffic(op, nbytes, library.size) // (2 * library.size)  # a copy reads and writes
    # A reduction in place writes the lines that it has read, which is cheaper than a second array.
    in_place = COLLECTIVES[op].reduces and COLLECTIVES[op].gives == "in place"
    offset = _SHIFT_BYTES if in_place else length
    memory = np.empty(offset + length, np.uint8)
    memory.fill(0)
    threads = min(resolve({}).threads, len(os.sched_getaffinity(0)))
    target, part, together = memory.ctypes.data, length // threads, threading.Barrier(threads)

    def alone() -> float:
        started = time.perf_counter()
        ctypes.memmove(target, target + offset, length)
        library.barrier()  # ranks that share a core copy one after the other
        return time.perf_counter() - started

    def one_part(number: int) -> float:
        together.wait()
        started = time.perf_counter()  # waking a thread is no part of the traffic
        ctypes.memmove(target + number * part, target + number * part + offset, part)
        return time.perf_counter() - started

    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for sample in range(_SAMPLES):
            memory[offset:].fill(sample)  # freshly written, as the calls' inputs are
            library.barrier()
            library.barrier()
            seconds.append(alone() if threads == 1 else max(pool.map(one_part, range(threads))))
            library.barrier()
    return 1e6 * float(np.median(library.share(np.array(seconds)).max(axis=0)))
