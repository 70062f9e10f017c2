"""`Request` and `Prequest`. The calls in lower case also return the objects that were received."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import plait
from plait.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, PROC_NULL, UNDEFINED
from plait.mpi.context import Context
from plait.mpi.errors import invalid, lacks
from plait.mpi.handles import Reference
from plait.mpi.status import Status
from plait.utils import logs

NO_ENVELOPE = (ANY_SOURCE, ANY_TAG, 0)
FROM_NOBODY = (PROC_NULL, ANY_TAG, 0)
_WARN_AFTER_SECONDS = 30


class Task:
    """Some of plait's requests, and what remains to do once all are done. A receive is first."""

    __slots__ = (
        "context",
        "envelope",
        "gives_object",
        "is_receive",
        "parts",
        "receipt",
        "stranded_at",
        "then",
        "value",
    )

    def __init__(
        self,
        context: Context | None,
        parts: Sequence[plait.Request[Any]] = (),
        then: Callable[[], object] | None = None,
        is_receive: bool = False,
        gives_object: bool = False,
    ) -> None:
        self.context = context
        self.parts = parts
        self.then = then
        self.is_receive = is_receive
        self.gives_object = gives_object
        self.envelope: tuple[Any, ...] = FROM_NOBODY if is_receive else NO_ENVELOPE
        self.value: Any = None
        self.receipt: plait.Request[Any] | None = None
        self.stranded_at = 0.0

    def has_ended(self) -> bool:
        for part in self.parts:  # noqa: SIM110 (programs spin on this)
            if not part.done():
                return False
        return True

    def done(self) -> bool:
        """As a test sees it."""
        return self.has_ended() and not (self.is_receive and self._is_stranded())

    def _is_stranded(self) -> bool:
        """Whether it is a receive whose sender has finished without fault.

        A right program may go on testing it, and cancel it. Only to wait for it is an error.
        """
        try:
            for part in self.parts[:1]:
                part._operation.wait(None)
        except plait.Error as error:
            if error._cause == "closed":
                self.stranded_at = self.stranded_at or time.monotonic()
                if time.monotonic() - self.stranded_at > _WARN_AFTER_SECONDS:
                    self.stranded_at = math.inf
                    logs.warn(f"a request that can never end is still being tested: {error}")
                return True
        return False

    def cancel(self) -> None:
        if self.is_receive and len(self.parts) == 1:
            [part] = self.parts
            if part.cancel() or (part.done() and self._is_stranded()):
                self.parts, self.then, self.envelope = (), None, (*NO_ENVELOPE, True)

    def finish(self, status: Status | None) -> Any:
        """Waits. It may be called again."""
        if parts := self.parts:
            try:
                for part in parts:
                    value = part.wait()
            except plait.Error as error:
                if not part.cancelled():  # as another thread may have done meanwhile
                    assert self.context is not None
                    raise self.context.report(error) from error.__cause__
            else:
                self.parts = ()
                self.value = value if self.gives_object else None
                self.receipt = parts[0] if self.is_receive else None
                if self.then is not None:
                    self.then()
        if status is not None:
            status._set(*self._envelope())
        return self.value

    def _envelope(self) -> tuple[Any, ...]:
        if self.receipt is None or self.context is None:
            return self.envelope
        found: Any = self.receipt.status
        return found.source - self.context.remote.start, found.tag, found.nbytes


class Receive(Task):
    """Programs abandon receives that they no longer expect to match, and that is no fault.

    plait would report such a request's failure once its sender has finished, so it is kept.
    """

    __slots__ = ()
    _abandoned: ClassVar[list[Task]] = []

    def __del__(self) -> None:
        if self.parts:
            self._abandoned.append(self)
            if len(self._abandoned).bit_count() == 1:  # ever more seldom, if many stay
                self.release_ended()

    @classmethod
    def release_ended(cls) -> None:
        for task in cls._abandoned.copy():
            if task.has_ended():
                task._is_stranded()
                with contextlib.suppress(ValueError):  # another thread is at it too
                    cls._abandoned.remove(task)


class Persistent:
    def __init__(self, start: Callable[[], Task]) -> None:
        self.start = start
        self.task: Task | None = None


class Request(Reference[Task | Persistent]):
    """A call in flight. It advances on its own, and is null once a wait or a test has ended it."""

    __slots__ = ()
    _ERROR_CLASS = ERR_REQUEST

    @classmethod
    def _of(cls, state: Task | Persistent | None) -> Self:
        made = object.__new__(cls)
        made._state = state
        return made

    @property
    def _task(self) -> Task | None:
        state = self._state
        return state.task if isinstance(state, Persistent) else state

    def _end(self, status: Status | None) -> Any:
        state = self._state
        task = (state.task if isinstance(state, Persistent) else state) or _IDLE
        try:
            return task.finish(status)
        finally:
            if not task.parts or task.has_ended():  # and not merely interrupted
                if isinstance(state, Persistent):
                    state.task = None
                else:
                    self._state = None

    def Wait(self, status: Status | None = None) -> bool:
        self._end(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return self._end(status)

    def Test(self, status: Status | None = None) -> bool:
        return _test(self, status)[0]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _test(self, status)

    def Get_status(self, status: Status | None = None) -> bool:
        """As `Test`, but the request stays as it is."""
        task = self._task or _IDLE
        if is_done := task.done():
            task.finish(status)
        return is_done

    def Cancel(self) -> None:
        """Only a receive that no message has matched is withdrawn."""
        _ = self._live
        if task := self._task:
            task.cancel()

    def Free(self) -> None:
        _ = self._live
        self._state = None

    def free(self) -> None:
        self._state = None

    get_status = Get_status
    cancel = Cancel

    @classmethod
    def Waitall(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> bool:
        _end_all(requests, statuses)
        return True

    @classmethod
    def waitall(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        return _end_all(requests, statuses)

    @classmethod
    def Testall(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> bool:
        return bool(Request.testall(requests, statuses)[0])

    @classmethod
    def testall(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        if all(task.done() for task in _active(requests).values()):
            return True, _end_all(requests, statuses)
        return False, None

    @classmethod
    def Waitany(cls, requests: Sequence[Request], status: Status | None = None) -> int:
        return int(Request.waitany(requests, status)[0])

    @classmethod
    def waitany(cls, requests: Sequence[Request], status: Status | None = None) -> Any:
        if not (active := _active(requests)):
            return UNDEFINED, _IDLE.finish(status)
        index = _first_done(active)
        return index, requests[index]._end(status)

    @classmethod
    def Testany(cls, requests: Sequence[Request], status: Status | None = None) -> tuple[int, bool]:
        index, flag, _ = Request.testany(requests, status)
        return index, flag

    @classmethod
    def testany(cls, requests: Sequence[Request], status: Status | None = None) -> Any:
        if not (active := _active(requests)):
            return UNDEFINED, True, _IDLE.finish(status)
        for index, task in active.items():
            if task.done():
                return index, True, requests[index]._end(status)
        return UNDEFINED, False, None

    @classmethod
    def Waitsome(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        return Request.waitsome(requests, statuses)[0]

    @classmethod
    def waitsome(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        if (active := _active(requests)) and not active[index := _first_done(active)].done():
            requests[index]._end(None)  # which raises
        return Request.testsome(requests, statuses)

    @classmethod
    def Testsome(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        return Request.testsome(requests, statuses)[0]

    @classmethod
    def testsome(cls, requests: Sequence[Request], statuses: list[Status] | None = None) -> Any:
        if not (active := _active(requests)):
            return None, None
        indices = [index for index, task in active.items() if task.done()]
        return indices, _end_all([requests[index] for index in indices], statuses)


lacks(
    Request,
    "Get_status_any Get_status_all Get_status_some get_status_any get_status_all get_status_some",
)


class Prequest(Request):
    """A call that can be started again and again. It is null only once it is freed."""

    __slots__ = ()

    @classmethod
    def _can_refer_to(cls, other: object) -> bool:
        return isinstance(other, Request) and not isinstance(other._state, Task)

    def Start(self) -> None:
        state = self._live
        assert isinstance(state, Persistent)
        if state.task is not None:
            raise invalid(ERR_REQUEST, "this request is active: wait for it before it starts again")
        state.task = state.start()

    @classmethod
    def Startall(cls, requests: Iterable[Prequest]) -> None:
        for request in requests:
            request.Start()


def _test(request: Request, status: Status | None) -> tuple[bool, Any]:
    return (True, request._end(status)) if (request._task or _IDLE).done() else (False, None)


def _active(requests: Sequence[Request]) -> dict[int, Task]:
    return {index: task for index, each in enumerate(requests) if (task := each._task)}


def _first_done(active: dict[int, Task]) -> int:
    """If none can ever be done, the first."""
    while True:
        awaited = []
        for index, task in active.items():
            if (part := next((part for part in task.parts if not part.done()), None)) is not None:
                awaited.append(part)
            elif task.done():
                return index
        if not awaited:
            return next(iter(active))
        plait.wait_any(awaited)


def _end_all(requests: Sequence[Request], statuses: list[Status] | None) -> list[Any]:
    """If one fails, the others stay active and keep their objects, for a later wait."""
    if statuses is not None:
        statuses += [Status() for _ in range(len(requests) - len(statuses))]
    for index, request in enumerate(requests):
        try:
            (request._task or _IDLE).finish(None if statuses is None else statuses[index])
        except plait.Error:
            with contextlib.suppress(plait.Error):
                request._end(None)
            raise
    return [request._end(None) for request in requests]


_IDLE = Task(None)
REQUEST_NULL = Request._predefined("REQUEST_NULL", None)
