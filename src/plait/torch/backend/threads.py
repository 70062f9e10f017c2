"""Threads that complete futures. A future's callbacks may block, so there are as many as needed."""

from __future__ import annotations

import atexit
import collections
import os
import queue
import threading
from collections.abc import Callable
from typing import Protocol

PASSIVE_WAIT_SECONDS = 0.1  # between looks at whether Python is ending


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.stopping = False
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], None]) -> None:
        if self.stopping:
            task()
            return
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._serve, name="plait-futures", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it holds tensors
            self._idle.release()
        self._tasks.put(None)

    def stop(self) -> None:
        """A daemon thread that is inside torch when Python ends would abort the process."""
        self.stopping = True
        self._tasks.put(None)
        for thread in self._threads:
            thread.join()


pool = _Pool()
atexit.register(pool.stop)
os.register_at_fork(after_in_child=pool.reset)


class Awaited(Protocol):
    def wait_passively(self) -> None: ...
    def fulfil(self) -> None: ...


class Line:
    """Calls that finish in order, so that one sleeping thread serves any number of them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: collections.deque[Awaited] = collections.deque()
        self._lock = threading.Lock()

    def add(self, awaited: Awaited) -> None:
        with self._lock:
            self._waiting.append(awaited)
            is_first = len(self._waiting) == 1
        if is_first:
            pool.submit(self._serve)

    def _serve(self) -> None:
        self._waiting[0].wait_passively()
        with self._lock:
            first = self._waiting.popleft()
            more = bool(self._waiting)
        if more:  # on another thread, since the first one's callbacks may wait for the rest
            pool.submit(self._serve)
        first.fulfil()
