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

    def __contains__(self, operation: _engine.Operation) -> bool:
        return operation in self._futures

    def add(self, operation: _engine.Operation, future: asyncio.Future[None]) -> None:
        futures = self._futures.setdefault(operation, [])
        futures.append(future)
        if len(futures) == 1:
            operation.signal_on(self._event)

    def remove(self, operation: _engine.Operation, future: asyncio.Future[None]) -> None:
        self._futures[operation].remove(future)
        if self._futures[operation]:
            return
        del self._futures[operation]
        operation.signal_on(None)
        if not self._futures:
            del _watches[self._loop]
            self._loop.remove_reader(self._event)
            os.close(self._event)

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
        watch.remove(operation, future)


async def until_received(operation: _engine.Operation) -> None:
    """A cancelled task withdraws its receive. If that is too late, it first gets the message."""
    task = asyncio.current_task()
    try:
        await until_done(operation)
    except asyncio.CancelledError:
        watch = _watches.get(loop := asyncio.get_running_loop())
        if task is None or (watch and operation in watch) or operation.cancel():
            raise
        await until_done(operation)
        loop.call_soon(_cancel_again, task)


def _cancel_again(task: asyncio.Task[object]) -> None:
    if task.cancelling():  # a timeout whose block has ended has taken its request back
        task.uncancel()
        task.cancel()
