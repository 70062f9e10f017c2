"""Calls that run on copies of their tensors, and whose results Python writes back."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from plait.errors import Error
from plait.torch.backend.batch import Pending
from plait.torch.backend.threads import PASSIVE_WAIT_SECONDS, Line, pool


class _WriteBack:
    """It runs once, on the first thread that finds the call done."""

    def __init__(self, request: Pending, write: Callable[[], None]) -> None:
        self._request = request
        self._write: Callable[[], None] | None = write
        self._lock = threading.Lock()
        self.error: Error | None = None

    def wait_passively(self) -> None:
        while not self._request._wait_passively(PASSIVE_WAIT_SECONDS) and not pool.stopping:
            pass

    def fulfil(self) -> None:
        if not self._request.done():
            return
        with self._lock:
            write, self._write = self._write, None
            try:
                if write is not None:
                    write()
            except Error as error:
                self.error = error
            except RuntimeError as error:  # of a device
                self.error = Error(f"cannot write the result back: {error}")
            finally:
                unwritten.pop(self, None)

    def cancel(self) -> None:
        with self._lock:
            self._write = None


unwritten: dict[_WriteBack, None] = {}
"""In the order of their calls."""

_line = Line()
os.register_at_fork(after_in_child=unwritten.clear)
os.register_at_fork(after_in_child=_line.reset)


def write_finished() -> None:
    """After a blocking call, earlier calls' results must be in place, awaited or not."""
    for write_back in list(unwritten):
        write_back.fulfil()


class Staged:
    """A request that counts as done only once `write` has delivered its result."""

    def __init__(self, request: Pending, write: Callable[[], None]) -> None:
        self._request = request
        self._write_back = _WriteBack(request, write)
        unwritten[self._write_back] = None
        _line.add(self._write_back)

    def done(self) -> bool:
        if is_done := self._request.done():
            self._write_back.fulfil()
        return is_done

    def wait(self, timeout: float | None = None) -> Any:
        try:
            result = self._request.wait(timeout)
        except Error:
            if not self._request.done():
                raise
            try:
                result = self._request.wait()  # it may have ended well just after the timeout
            except Error:
                self._write_back.cancel()
                raise
        self._write_back.fulfil()
        if self._write_back.error is not None:
            raise self._write_back.error
        return result

    def _wait_passively(self, limit: float) -> bool:
        return self._request._wait_passively(limit) and self.done()

    def _drop(self) -> None:
        self._request._drop()

    __del__ = _drop  # the write-back may hold the request for longer
