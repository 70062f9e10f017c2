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
_LEAST_BYTES = 64
_BYTES_A_RATE = 96 << 20
_BUS_TURNS = 3
_SLOWED = 0.8  # as for links, a smaller difference may be noise
_NO_LIMIT = 1e15


def _rate(nbytes: int, action: Callable[[], object], before: Callable[[], object] = int) -> float:
    repeats = max(1, (2 << 20) // max(nbytes, 1 << 10))
    times = []
    # A cache takes several passes to settle on what it keeps, so the first half does not count.
    for _ in range(min(max(_BYTES_A_RATE // (max(nbytes, 1 << 10) * repeats), 4), 32)):
        before()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        times.append(time.perf_counter() - start)
    return nbytes * repeats / statistics.median(times[len(times) // 2 :])


def _copy_rate(
    alone: Group, nbytes: int, step: int = 1, before: Callable[[], object] = int
) -> float:
    """In a group of one, an allgather is the engine's own copy, with its choice of stores."""
    x, out = np.ones(nbytes // 4 * step, "f4")[::step], np.ones(nbytes // 4, "f4")
    return _rate(nbytes, lambda: alone.allgather(x, out=out), before)


def of_one_core(alone: Group, processor: Processor) -> Processor:
    def reduce_rate(nbytes: int) -> float:
        total, term = np.ones((2, nbytes // 4), "f4")
        return _rate(nbytes, lambda: np.add(total, term, out=total))

    def curve(rate: Callable[[int], float], sizes: tuple[int, ...] = SIZES) -> Rate:
        # Prices never fall, so a fixed time that is left in the first point would raise all others.
        fixed = _LEAST_BYTES / rate(_LEAST_BYTES)

        def net_rate(nbytes: int) -> float:
            seconds = nbytes / rate(nbytes)
            return nbytes / max(seconds - fixed, seconds / 4)

        # A point's size is that of both arrays.
        return tuple((float(nbytes), net_rate(nbytes // 2)) for nbytes in sizes)

    empty = np.empty(1, "f4")
    return processor._replace(
        call=1 / _rate(1 << 10, lambda: alone.allreduce(empty)) * (1 << 10),
        copy=curve(lambda nbytes: _copy_rate(alone, nbytes)),
        strided_copy=curve(lambda nbytes: _copy_rate(alone, nbytes, 2), SIZES[1:4:2]),
        reduce=curve(reduce_rate),
        fresh_memory=_rate(SIZES[2], _touch_new_pages),
        tcp_rate=_socket_rate(),
    )


def of_the_bus(alone: Group, together: Group) -> Rate:
    """What the cores of `together` copy at once, at the sizes where they slow each other."""
    sizes = SIZES[2:]  # below these, each core works in its own cache
    turns = []
    for _ in range(_BUS_TURNS):
        solo = [_copy_rate(alone, n // 2) if together.rank == 0 else 0 for n in sizes]
        at_once = [_copy_rate(alone, n // 2, before=together.barrier) for n in sizes]
        turns.append(together.allreduce(np.array([solo, at_once])))
    # It is a limit, so a disturbed turn says nothing of it.
    solo, at_once = np.max(turns, axis=0).tolist()
    limits = map(bus_limit, solo, at_once, [together.size] * len(sizes))
    return (float(SIZES[1]), _NO_LIMIT), *zip(map(float, sizes), limits, strict=True)


def bus_limit(solo: float, at_once: float, cores: int) -> float:
    """Cores that each keep their own speed show how fast they are, and not how fast the bus is."""
    return at_once if at_once < _SLOWED * cores * solo else _NO_LIMIT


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
