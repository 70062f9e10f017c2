"""A call that has been started."""

from __future__ import annotations

import _thread
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from plait import _engine
from plait.calls import options
from plait.errors import Timeout, UsageError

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


class Status(_engine.Status):
    """A message's `source`, `tag` and length in `nbytes`, as a probe or a receive finds them.

    `count` is the length in elements, and `dtype` the sender's; each is None where it is not known.
    `is_object` says that `send_object` sent it.
    """

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__()


class Request(Generic[Result]):
    """What a call with ``async_op=True`` returns. The call advances whether or not it is awaited.

    Leave the call's arrays alone until it is done. Dropping a request does not cancel it: its
    arrays are then held until a later asynchronous call, or `close`, finds it done. If it fails,
    the group's next call, `close` or the exit raises its error. At exit, a failed request that was
    never waited for is printed, and the status is 1.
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

        If `timeout` seconds pass first, this raises `Timeout` and the call goes on. It is this
        method that fills a receive's `status`, and that writes the result of minloc, maxloc or a
        function.
        """
        limit = 0.0 if timeout == 0 else options.timeout(timeout)
        if not self._operation.wait(limit):
            ranks = set(self._operation.awaited_ranks())
            raise Timeout(f"the call is still under way after {limit:g} s{_naming(ranks)}", ranks)
        return self._result

    def __await__(self) -> Generator[Any, None, Result]:
        """As `wait`, under asyncio. If the task is cancelled, the call goes on.

        A receive is withdrawn instead. If a message has matched it already, the task gets that
        message, and is cancelled at its next `await`.
        """
        if not self.done():
            from plait.runtime import awaiting  # asyncio is slow to import

            yield from awaiting.until_done(self._operation).__await__()
        return self.wait()

    def cancel(self) -> bool:
        """Withdraw a receive or a probe that no message has matched, and return whether it is.

        `wait` then raises `UsageError`. Any other call goes on.
        """
        return self._operation.cancel()

    def cancelled(self) -> bool:
        """Whether `cancel` has withdrawn it."""
        return self._operation.is_cancelled()

    @property
    def status(self) -> Status | None:
        """That of the message of a receive or a probe that has ended well, and otherwise None."""
        status: Status | None = self._operation.status()
        return status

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


class Receipt(Request[Any]):
    """A receive or a probe, whose result is known only once it is done."""

    __slots__ = ()

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        if timeout is None:
            self._operation.wait(None)
        else:
            super().wait(timeout)
        return self._operation.received()

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            from plait.runtime import awaiting

            yield from awaiting.until_received(self._operation).__await__()
        return self.wait()


class Deferred(Request[Any]):
    """A call whose result takes a last step in Python, which the first `wait` makes."""

    __slots__ = ("_error", "_finish", "_lock")

    def __init__(
        self, operation: _engine.Operation, group: object, finish: Callable[[], Any]
    ) -> None:
        super().__init__(operation, group, None)
        self._finish: Callable[[], Any] | None = finish
        self._error: BaseException | None = None
        self._lock = _thread.allocate_lock()

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        super().wait(timeout)
        with self._lock:
            finish, self._finish = self._finish, None
            try:
                self._result = finish() if finish else self._result
            except (
                BaseException
            ) as error:  # it may have overwritten its terms, so it is not retried
                self._error = error
        if self._error:
            raise self._error
        return self._result


def wait_any(requests: Iterable[Request[Any]], timeout: float | timedelta | None = None) -> int:
    """Wait until one of the requests is done, and return the index of the first that is.

    Its `wait` then gives its result, or raises its error. If `timeout` seconds pass first, this
    raises `Timeout` and the calls go on. The requests may be of any calls and any groups.
    """
    listed = list(requests) if isinstance(requests, Iterable) else []
    if not listed or not all(isinstance(each, Request) for each in listed):
        raise UsageError(f"expected a list of one request or more, not {requests!r}")
    limit = 0.0 if timeout == 0 else options.timeout(timeout)
    index = _engine.wait_any([each._operation for each in listed], limit)
    if index is None:
        ranks = {rank for each in listed for rank in each._operation.awaited_ranks()}
        raise Timeout(f"no call is done after {limit:g} s{_naming(ranks)}", ranks)
    return index


def _naming(awaited: set[int]) -> str:
    return "".join(f"; it waits for rank {rank}" for rank in sorted(awaited))
