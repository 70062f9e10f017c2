"""A call that has been started."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Generic, TypeVar

from plait import _engine
from plait.calls import options
from plait.errors import Timeout

if TYPE_CHECKING:
    from datetime import timedelta

Result = TypeVar("Result", covariant=True)

# Dropped while in flight: the engine still uses their buffers, and their group must stay open.
_orphans: deque[tuple[_engine.Operation, object]] = deque()


def release_finished(*, all_of_them: bool = True) -> None:
    """Unless `all_of_them`, stop at one that is not done, and look at it last the next time."""
    for _ in range(len(_orphans)):
        try:
            orphan = _orphans.popleft()
        except IndexError:  # another thread is at it too
            return
        if not orphan[0].done():
            _orphans.append(orphan)
            if not all_of_them:
                return


class Request(Generic[Result]):
    """What a call with ``async_op=True`` returns. The call advances whether or not it is awaited.

    Leave the call's arrays alone until it is done. Dropping a request does not cancel it:
    its arrays are then held until a later asynchronous call, or `close`, finds it done. If it
    fails, the group's next call, `close` or the exit raises its error.
    """

    __slots__ = ("__weakref__", "_group", "_operation", "_result")

    def __init__(self, operation: _engine.Operation, group: object, result: Result) -> None:
        self._operation = operation
        self._group = group
        self._result = result
        if _orphans:
            release_finished(all_of_them=False)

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
        return self._result

    def _wait_passively(self, limit: float) -> bool:
        """Sleep while other threads advance the call. Return whether it is done."""
        return self._operation.wait_passively(limit)

    def _drop(self) -> None:
        """Nobody will wait for it, so the group is to report its failure."""
        self._operation.drop()

    def __del__(self, orphans: deque[tuple[_engine.Operation, object]] = _orphans) -> None:
        if not self._operation.done():
            self._operation.drop()
            orphans.append((self._operation, self._group))


class Receipt(Request[int]):
    """A receive, whose source may be known only once it is done."""

    __slots__ = ()

    def wait(self, timeout: float | timedelta | None = None) -> int:
        super().wait(timeout)
        return self._operation.source()
