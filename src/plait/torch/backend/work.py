"""A call, as torch holds it."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait.errors import Error
from plait.torch.backend.batch import Pending
from plait.torch.backend.compiler import never_compiled
from plait.torch.backend.errors import for_torch
from plait.torch.backend.futures import Futures, Promise
from plait.torch.backend.threads import Line


@never_compiled
class Work(dist.Work):
    """Every question goes to the engine, so no answer waits for another Python thread."""

    _future: torch.futures.Future[Any] | None = None
    profiled: Promise | None = None

    def __init__(self, pending: Pending | None, outputs: Any, futures: Futures | None) -> None:
        """`pending` is None if the call is over, and `futures` if it is a send or a receive."""
        dist.Work.__init__(self)
        self.pending = pending
        self._outputs = outputs
        self._futures = futures

    def wait(self, timeout: timedelta | None = None) -> bool:
        """C++ passes a timeout of zero for none. One that runs out breaks nothing."""
        try:
            if self.pending is not None:
                self.pending.wait(timeout.total_seconds() if timeout else None)
        except Error as error:
            raise for_torch(error) from None
        if self.profiled is not None:
            self.profiled.join()
        return True

    def is_completed(self) -> bool:
        return self.pending is None or self.pending.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return tensors_in(self._outputs)

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            devices = {tensor.device for tensor in tensors_in(self._outputs) if tensor.is_cuda}
            promise = Promise(self.pending, self.result, [*devices])
            self._future = promise.future
            if self.is_completed():
                promise.fulfil()
            elif self._futures is None:
                Line().add(promise)
            else:
                self._futures.keep(promise)
        return self._future

    def _source_rank(self) -> int:
        self.wait()
        source = self.pending and self.pending.wait()
        if not isinstance(source, int):
            raise RuntimeError("only a receive has a source rank")
        return source

    source_rank = _source_rank


FINISHED = Work(None, [], None)
"""Of every blocking call, whose caller only waits for it."""


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
