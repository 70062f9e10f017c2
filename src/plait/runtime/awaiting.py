"""Waiting for operations under asyncio. The engine wakes the loop, so nothing polls."""

from __future__ import annotations

import asyncio
import os

from plait import _engine


class _Watch:
    """What one event loop waits for. It exists only as long as there is something."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._event = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._futures: dict[_engine.Operation, list[asyncio.Future[None]]] = {}
        loop.add_reader(self._event, self._wake)

    def add(self, operation: _engine.Operation, future: asyncio.Future[None]) -> None:
        futures = self._futures.setdefault(operation, [])
        futures.append(future)
        if len(futures) == 1:
            operation.signal_on(self._event)

    def remove(self, operation: _engine.Operation, future: asyncio.Future[None]) -> bool:
        """Return whether nothing else waits for the operation."""
        self._futures[operation].remove(future)
        if self._futures[operation]:
            return False
        del self._futures[operation]
        operation.signal_on(None)
        if not self._futures:
            del _watches[self._loop]
            self._loop.remove_reader(self._event)
            os.close(self._event)
        return True

    def _wake(self) -> None:
        os.eventfd_read(self._event)
        for operation, futures in self._futures.items():
            if operation.has_ended():
                for future in futures:
                    if not future.done():
                        future.set_result(None)


_watches: dict[asyncio.AbstractEventLoop, _Watch] = {}


async def until_done(operation: _engine.Operation) -> None:
    loop = asyncio.get_running_loop()
    watch = _watches.get(loop) or _watches.setdefault(loop, _Watch(loop))
    future = loop.create_future()
    try:
        watch.add(operation, future)
        if not operation.has_ended():
            await future
    finally:
        # A receive that nobody waits for any more would swallow the next message.
        if watch.remove(operation, future) and future.cancelled():
            operation.cancel()
