"""The backend that torch calls. It is pure Python, so no build is tied to a torch release.

Beyond what docs/torch.md lists, these limits hold:

- A tensor has no read-only flag, so one that `torch.from_numpy` made of a read-only array is
  overwritten, as by Gloo.
- A receive's timeout counts from `wait` or `get_future`.
- `Future.wait` is torch's, and is deaf to Ctrl-C. `Work.wait` hears it.
- If a dropped `Work` fails, the group's next call, its destruction or the exit raises the error,
  unless a future has it.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _distributed_c10d as c10d

from _plait_torch import patches
from plait.errors import Error, UsageError
from plait.runtime.group import Group
from plait.torch.backend import (
    any_device,
    buffers,
    calls,
    monitored_barrier,
    profiling,
    staging,
)
from plait.torch.backend.batch import Batch, Pending
from plait.torch.backend.compiler import never_compiled
from plait.torch.backend.devices import HostCopies
from plait.torch.backend.errors import for_torch
from plait.torch.backend.futures import Futures
from plait.torch.backend.short_forms import long_form
from plait.torch.backend.threads import Line
from plait.torch.backend.work import FINISHED, Work

if TYPE_CHECKING:
    _Base = object
else:
    _Base = c10d.Backend if patches.has_python_backends() else object

_ZERO = timedelta(0)
_unwritten = staging.unwritten
_is_profiling = torch.autograd._profiler_enabled


class _ThreadState(threading.local):
    works: list[Work] | None = None
    """If it is a list, the backend adds each work that it returns."""


thread = _ThreadState()


def give_up(error: BaseException, record: object = None) -> None:
    staging.write_finished()  # nothing may be written after its call has raised
    if record is not None:
        profiling.end(record)
    if isinstance(error, Error):
        raise for_torch(error) from None


def _collective(start: Callable[..., Any], event: str, options_type: type, *depths: int) -> Any:
    """The method that runs `start`. `depths` tells how many lists each argument lies in."""
    inputs = min(len(depths), 2) - 1

    def method(self: Backend, *args: Any, opts: object = None, **kwargs: Any) -> Work:
        group, futures, record = self.group, self.futures, None
        if futures.of_hooks:
            futures.settle_hooks()
        before = group._communicator.collectives
        try:
            if opts is not None:
                args = (*args, opts)
            if kwargs or not args or type(args[-1]) is not options_type:
                args = long_form(options_type, depths, args, kwargs)
            if _is_profiling():
                record = profiling.begin(f"{self.given_name}:{event}", args[inputs])
            options = args[-1]
            timeout = options.timeout  # negative if it is not set
            limit = timeout.total_seconds() if timeout > _ZERO else None
            detach = options.asyncOp
            if self.has_accelerator:
                pending = any_device.start_collective(group, start, args, limit, detach)
            else:
                pending = start(group, *args, limit, detach)
            if not detach and _unwritten:
                staging.write_finished()
        except BaseException as error:
            group._refuse_unless_started(before, event, error)
            give_up(error, record)
            raise
        work = Work(pending, args[0], futures) if detach else FINISHED
        if record is not None:
            profiling.end_with(work, record, futures.line)
        return self._handed_over(work)

    return method


@never_compiled
class Backend(_Base):
    """From torch 2.14 it is a `c10d.Backend`, to which the dispatcher sends calls."""

    def __init__(self, group: Group, given_name: str, *, has_accelerator: bool) -> None:
        """`given_name` is what the user asked for. `has_accelerator` is true if any rank has."""
        if patches.has_python_backends():
            super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        self.given_name = given_name
        self.has_accelerator = has_accelerator
        self.futures = Futures()
        self.buffer_pool = buffers.Pool()
        # In Gloo's place it has Gloo's options, for code that reads them. Only the timeout counts.
        self._options: c10d.Backend.Options = (
            c10d.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            if given_name == "gloo"
            else c10d.Backend.Options(given_name)
        )
        if given_name == "gloo":
            group._communicator.loosen_receives()
        self.coalesced: list[Pending | None] | None = None
        self._monitored_barriers = itertools.count()

    def related(self, group: Group, given_name: str) -> Backend:
        """The backend of a group that was made from this one's."""
        backend = Backend(group, given_name, has_accelerator=self.has_accelerator)
        backend.set_timeout(self._options._timeout)
        return backend

    allreduce = allreduce_sparse = _collective(
        calls.allreduce, "all_reduce", c10d.AllreduceOptions, 1
    )
    allreduce_coalesced = _collective(
        calls.allreduce_coalesced, "all_reduce", c10d.AllreduceCoalescedOptions, 1
    )
    adasum = _collective(calls.adasum, "all_reduce", c10d.AllreduceOptions, 1)
    reduce = _collective(calls.reduce, "reduce", c10d.ReduceOptions, 1)
    broadcast = _collective(calls.broadcast, "broadcast", c10d.BroadcastOptions, 1)
    allgather = _collective(calls.allgather, "all_gather", c10d.AllgatherOptions, 2, 1)
    allgather_coalesced = _collective(
        calls.allgather_coalesced, "all_gather", c10d.AllgatherOptions, 2, 1
    )
    all_gather_single = _collective(
        calls.all_gather_single, "all_gather", c10d.AllgatherOptions, 0, 0
    )
    all_gather_single_coalesced = _collective(
        calls.all_gather_single_coalesced, "all_gather", c10d.AllgatherOptions, 1, 1
    )
    gather = _collective(calls.gather, "gather", c10d.GatherOptions, 2, 1)
    gather_single = _collective(calls.gather_single, "gather", c10d.GatherOptions, 0, 0)
    scatter = _collective(calls.scatter, "scatter", c10d.ScatterOptions, 1, 2)
    reduce_scatter = _collective(
        calls.reduce_scatter, "reduce_scatter", c10d.ReduceScatterOptions, 1, 2
    )
    reduce_scatter_single = _collective(
        calls.reduce_scatter_single, "reduce_scatter", c10d.ReduceScatterOptions, 0, 0
    )
    reduce_scatter_single_coalesced = _collective(
        calls.reduce_scatter_single_coalesced, "reduce_scatter", c10d.ReduceScatterOptions, 1, 1
    )
    alltoall = _collective(calls.alltoall, "all_to_all", c10d.AllToAllOptions, 1, 1)
    all_to_all_single = _collective(
        calls.all_to_all_single, "all_to_all", c10d.AllToAllOptions, 0, 0, 0, 0
    )
    barrier = _collective(calls.barrier, "barrier", c10d.BarrierOptions)

    def send(self, tensors: calls.Tensors, dstRank: int, tag: int) -> Work:
        return self._transfer("send", self.group.send, tensors, dstRank, tag)

    def recv(self, tensors: calls.Tensors, srcRank: int, tag: int) -> Work:
        return self._transfer("recv", self.group.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: calls.Tensors, tag: int) -> Work:
        return self._transfer("recvAnySource", self.group.recv, tensors, None, tag)

    def _transfer(
        self,
        event: str,
        call: Callable[..., Any],
        tensors: calls.Tensors,
        peer: int | None,
        tag: int,
    ) -> Work:
        record = profiling.begin(f"{self.given_name}:{event}", tensors) if _is_profiling() else None
        try:
            if (tensor := calls.only(tensors)).is_cpu:
                pending = call(tensor, peer, tag=tag, async_op=True)
            else:
                # In Gloo's place, a message may leave the end of its receive as it was.
                is_read = event == "send" or self.given_name == "gloo"
                copies = HostCopies(tensor if is_read else [], [] if event == "send" else tensor)
                pending = copies.run(lambda x: call(x, peer, tag=tag, async_op=True), tensors, True)
        except BaseException as error:
            give_up(error, record)
            raise
        work = Work(pending, tensors, None)
        if record is not None:
            profiling.end_with(work, record, Line())
        return self._handed_over(work)

    def _handed_over(self, work: Work) -> Work:
        if self.coalesced is not None:
            self.coalesced.append(work.pending)
        if thread.works is not None:
            thread.works.append(work)
        return work

    def monitored_barrier(
        self, timeout: c10d.BarrierOptions | timedelta | float | None, wait_all_ranks: bool = False
    ) -> None:
        if isinstance(timeout, c10d.BarrierOptions):
            timeout = timeout.timeout if timeout.timeout >= _ZERO else None
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        try:
            if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
                raise UsageError(f"timeout={timeout!r} is not valid: expected a timedelta")
            number = next(self._monitored_barriers)
            monitored_barrier.run(self.group, number, seconds, wait_all_ranks)
        except Error as error:
            raise for_torch(error) from None

    def start_coalescing(self) -> None:
        self.coalesced = []

    def end_coalescing(self) -> Work:
        parts, self.coalesced = self.coalesced or [], None
        return self._handed_over(Work(Batch(parts), [], None))

    # Torch reads these as properties.

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    supports_splitting = property(lambda _: patches.has_python_backends())
    supports_shrinking = property(lambda _: patches.has_python_backends())
    supports_coalescing = property(lambda _: False)  # or `batch_isend_irecv` would give one work

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    def split(self, _store: object, ranks: list[int], options: Any) -> Backend:
        """Torch crashes on None, so an outsider gets a group of one, which `split_group` drops."""
        members = ranks if self.group.rank in ranks else [self.group.rank]
        return self._derive(lambda: self.group.subgroup(members), options)

    def shrink(self, ranks_to_exclude: list[int], flags: int = 0, options: Any = None) -> Backend:
        """Only the ranks that stay call it. It works on a group that a death has broken too."""
        staying = [rank for rank in range(self.group.size) if rank not in ranks_to_exclude]
        backend = self._derive(lambda: self.group.subgroup(staying), options)
        if flags & torch.distributed.distributed_c10d.SHRINK_ABORT:
            self.group.abort()
        return backend

    def _derive(self, make: Callable[[], Group], options: Any) -> Backend:
        try:
            backend = self.related(make(), self.given_name)
        except Error as error:
            raise for_torch(error) from None
        if options is not None:
            backend.set_timeout(options._timeout)
        return backend

    def perform_nocolor_split(self, _device: object) -> None:
        """Torch calls it on the ranks outside a new group, from which plait needs nothing."""

    def eager_connect_single_device(self, _device: object) -> None:
        """Links are made on first use."""

    def set_timeout(self, timeout: timedelta) -> None:
        self.group._set_timeout(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        try:
            self.group.close()
        except Error as error:
            raise for_torch(error) from None
        finally:
            staging.write_finished()
            self.buffer_pool.clear()

    def _get_sequence_number_for_group(self) -> int:
        return self.group._communicator.collectives

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero."""

    def getBackendName(self) -> str:
        return self.given_name

    name = getBackendName

    def rank(self) -> int:
        return self.group.rank

    def size(self) -> int:
        return self.group.size
