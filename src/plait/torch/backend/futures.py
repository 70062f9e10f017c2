"""The futures of calls in flight."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from plait.errors import Error
from plait.torch.backend.batch import Pending
from plait.torch.backend.threads import PASSIVE_WAIT_SECONDS, Line, pool


class _ThreadState(threading.local):
    in_hook_callback = False


_thread = _ThreadState()


class Promise:
    """A future, which gets the value or the error of `outcome` once `pending` is done."""

    def __init__(
        self,
        pending: Pending | None,
        outcome: Callable[[], Any],
        devices: list[int | str | torch.device] | None = None,
    ) -> None:
        """`devices` are those on whose streams the future's callbacks may leave work."""
        self._pending = pending
        self._claim = threading.Lock()
        self._unfulfilled = threading.Lock()
        self._unfulfilled.acquire()
        self.of_hook = False

        def value(_trigger: object) -> Any:
            if pending is not None and not pending.done():
                raise Error("the process is ending with the call still under way")
            return outcome()

        # C++ takes what `set_exception` is given for a value, but sees an error raised in `then`.
        self._trigger: Any = torch.futures.Future(devices=devices)
        self.future: torch.futures.Future[Any] = self._trigger.then(value)

    def wait_passively(self) -> None:
        while (
            self._pending
            and not self._pending._wait_passively(PASSIVE_WAIT_SECONDS)
            and not pool.stopping
        ):
            pass

    def fulfil(self) -> None:
        """Run the callbacks on this thread, unless another has begun to."""
        if self._claim.acquire(blocking=False):
            outer, _thread.in_hook_callback = _thread.in_hook_callback, self.of_hook
            try:
                self._trigger.set_result(None)
            finally:
                _thread.in_hook_callback = outer
                self._unfulfilled.release()

    def join(self) -> None:
        """Wait until the callbacks have run."""
        with self._unfulfilled:
            pass

    def drive(self) -> None:
        """Wait in the engine, which beats a passive wait and hears Ctrl-C, and then fulfil."""
        if self._pending is not None:
            with contextlib.suppress(Error):  # the future carries it
                self._pending.wait()
        self.fulfil()


class Futures:
    """Sees to it that the futures of one group's collectives are fulfilled."""

    def __init__(self) -> None:
        self.line = Line()
        self.of_hooks: list[Promise] = []
        self.ddp_models: WeakSet[Any] = WeakSet()

    def keep(self, promise: Promise) -> None:
        if _thread.in_hook_callback:
            promise.of_hook = True
            promise.drive()  # so that the hook's whole chain is over when its first callback is
            return
        in_backward = torch._C._current_graph_task_id() >= 0
        if in_backward and self._serves_plain_ddp():
            # DDP's C++ will wait at the end of backward, deaf to Ctrl-C. This waits before it.
            torch.autograd.Variable._execution_engine.queue_callback(promise.drive)
        elif in_backward:
            promise.of_hook = True
            self.of_hooks.append(promise)
        self.line.add(promise)

    def _serves_plain_ddp(self) -> bool:
        """Whether the group has DDP models, and none of them has a Python communication hook."""
        return bool(self.ddp_models) and not any(model._comm_hooks for model in self.ddp_models)

    def settle_hooks(self) -> None:
        """Let the callbacks of DDP's Python hooks finish, before another collective starts.

        PowerSGD's start collectives of their own. Racing with the next bucket's, they would be in
        another order on each rank.
        """
        while self.of_hooks and not _thread.in_hook_callback:
            promise = self.of_hooks.pop(0)
            if torch._C._current_graph_task_id() >= 0:
                promise.drive()
                promise.join()
