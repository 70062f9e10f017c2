"""How fast a core copies and reduces, in and out of its caches."""

from __future__ import annotations

import mmap
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np

from plait.runtime.group import Group
from plait.topology import Processor, Rate

SIZES = (48 << 10, 384 << 10, 3 << 20, 12 << 20, 48 << 20)
"""None is a power of two, so that a benchmark of those judges the model and not its inputs."""

_PIECE_BYTES = 256 << 10


def _rate(nbytes: int, action: Callable[[], object], before: Callable[[], object] = int) -> float:
    repeats = max(1, (2 << 20) // nbytes)
    times = []
    for _ in range(4):
        before()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        times.append(time.perf_counter() - start)
    return nbytes * repeats / statistics.median(times[1:])


def copy_rate(
    alone: Group, nbytes: int, step: int = 1, before: Callable[[], object] = int
) -> float:
    """In a group of one, an allreduce with `out=` is the engine's own copy."""
    x, out = np.ones(nbytes // 4 * step, "f4")[::step], np.ones(nbytes // 4, "f4")
    return _rate(nbytes, lambda: alone.allreduce(x, out=out), before)


def of_one_core(alone: Group, processor: Processor) -> Processor:
    def reduce_rate(nbytes: int) -> float:
        total, term = np.ones((2, nbytes // 4), "f4")
        return _rate(nbytes, lambda: np.add(total, term, out=total))

    def curve(rate: Callable[[int], float], sizes: tuple[int, ...] = SIZES) -> Rate:
        # A point's size is that of both arrays.
        return tuple((float(nbytes), rate(nbytes // 2)) for nbytes in sizes)

    empty = np.empty(1, "f4")
    return processor._replace(
        call=1 / _rate(1 << 10, lambda: alone.allreduce(empty)) * (1 << 10),
        copy=curve(lambda nbytes: copy_rate(alone, nbytes)),
        strided_copy=curve(lambda nbytes: copy_rate(alone, nbytes, 2), SIZES[1:4:2]),
        reduce=curve(reduce_rate),
        fresh_memory=_rate(SIZES[2], _touch_new_pages),
        tcp_rate=_socket_rate(),
    )


def _touch_new_pages() -> None:
    with mmap.mmap(-1, SIZES[2], flags=mmap.MAP_PRIVATE) as pages:
        pages[:: mmap.PAGESIZE] = bytes(SIZES[2] // mmap.PAGESIZE)


def _socket_rate() -> float:
    """A slow wire hides the core's share of a message's time, so this uses a local socket."""
    data, room = np.ones((2, _PIECE_BYTES), "u1")
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)

        def pass_through() -> None:
            passed = 0
            while passed < _PIECE_BYTES:
                passed += far.recv_into(
                    room.data, near.send(data[passed:].data), socket.MSG_WAITALL
                )

        return 2 * _rate(_PIECE_BYTES, pass_through)  # it is both ends
