"""A call that has been started."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from plait import _engine
from plait.calls import options
from plait.errors import Timeout

if TYPE_CHECKING:
    from datetime import timedelta

Result = TypeVar("Result", covariant=True)

# Dropped while in flight: the engine still uses their buffers, and their group must stay open.
_orphans: list[tuple[_engine.Operation, object]] = []


def release_finished() -> None:
    for _ in range(len(_orphans)):
        try:
            orphan = _orphans.pop()
        except IndexError:  # another thread is at it too
            return
        if not orphan[0].done():
            _orphans.insert(0, orphan)


class Request(Generic[Result]):
    """What a call with ``async_op=True`` returns. The call advances whether or not it is waited for.

    Leave the call's arrays alone until it is done. Dropping a request does not cancel it.
    """

    __slots__ = ("__weakref__", "_group", "_operation", "_result")

    def __init__(
        self, operation: _engine.Operation, group: object, result: Callable[[], Result]
    ) -> None:
        self._operation = operation
        self._group = group
        self._result = result
        if _orphans:
            release_finished()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._operation.done()

    def wait(self, timeout: float | timedelta | None = None) -> Result:
        """Return what the blocking call would have, or raise its error.

        If `timeout` seconds pass first, this raises `Timeout` and the call goes on.
        """
        limit = 0.0 if timeout == 0 else options.timeout(timeout)
        if not self._operation.wait(limit):
            ranks = set(self._operation.awaited_ranks())
            awaited = "".join(f"; it waits for rank {rank}" for rank in sorted(ranks))
            raise Timeout(f"the call is still under way after {limit:g} s{awaited}", ranks)
        return self._result()

    def __del__(self, orphans: list[tuple[_engine.Operation, object]] = _orphans) -> None:
        if not self._operation.done():
            orphans.append((self._operation, self._group))
