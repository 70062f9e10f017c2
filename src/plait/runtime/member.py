"""What all the calls of a `Group` stand on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from plait import _engine
from plait.calls import options
from plait.calls.blocks import Blocks
from plait.calls.dispatch import Dispatcher
from plait.cost.candidate import Candidate
from plait.runtime.request import Deferred, Request

if TYPE_CHECKING:
    from datetime import timedelta

Seconds: TypeAlias = "float | timedelta | None"
Algorithm: TypeAlias = str | Candidate | None
Counts: TypeAlias = Iterable[int] | None

_NO_OP = object()


class Member:
    __slots__ = ("_calls", "_communicator", "rank", "size")

    _calls: Dispatcher
    _communicator: _engine.Communicator
    rank: int
    size: int

    def _run(
        self,
        name: str,
        data: Blocks,
        op: object,
        root: int,
        algorithm: Algorithm,
        timeout: Seconds,
        async_op: bool,
    ) -> Any:
        number = options.reduction(op, data.data) if op is not _NO_OP else 0
        operation = self._calls.collective(
            name, data, number, root, algorithm, timeout, bool(async_op)
        )
        if data.finish:
            return Deferred(operation, self, data.finish) if async_op else data.finish()
        result = data.target.given if data.target else None
        return Request(operation, self, result) if async_op else result

    def _refuse_unless_started(self, collectives: int, name: str, error: BaseException) -> None:
        """`collectives` is the communicator's count from before the call that failed."""
        if self._communicator.collectives != collectives:
            return
        if not isinstance(error, Exception):  # such as Ctrl-C, which also breaks a call that waits
            self._communicator.abort([self.rank], "interrupted")
        else:
            reason = f"refused {name}: {str(error) or type(error).__name__}"
            self._communicator.skip_collective(reason.encode(errors="replace").decode())
