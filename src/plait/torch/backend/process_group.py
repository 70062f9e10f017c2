"""The process group that torch calls. It is pure Python, so no build is tied to a torch release."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from plait.errors import Error, UsageError
from plait.runtime.group import Group
from plait.torch.backend import calls, monitored_barrier, profiling, staging
from plait.torch.backend.batch import Batch, Pending
from plait.torch.backend.errors import for_torch
from plait.torch.backend.futures import Futures
from plait.torch.backend.short_forms import long_form
from plait.torch.backend.threads import Line
from plait.torch.backend.work import Work

_ZERO = timedelta(0)
_FINISHED = Work(None, [], None)  # of every blocking call, whose caller only waits for it
_unwritten = staging.unwritten
_is_profiling = torch.autograd._profiler_enabled


def _give_up(error: BaseException, record: object) -> None:
    staging.write_finished()  # nothing may be written after its call has raised
    if record is not None:
        profiling.end(record)
    if isinstance(error, Error):
        raise for_torch(error) from None


def _collective(start: Callable[..., Any], event: str, options_type: type, *depths: int) -> Any:
    """The method that runs `start`. `depths` tells how many lists each argument lies in."""
    inputs = min(len(depths), 2) - 1

    def method(self: ProcessGroup, *args: Any, opts: object = None, **kwargs: Any) -> Work:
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
                record = profiling.begin(event, args[inputs])
            options = args[-1]
            timeout = options.timeout  # negative if it is not set
            limit = timeout.total_seconds() if timeout > _ZERO else None
            if options.asyncOp:
                work = Work(start(group, *args, limit, True), args[0], futures)
            else:
                start(group, *args, limit, False)
                work = _FINISHED
                if _unwritten:
                    staging.write_finished()
        except BaseException as error:
            group._refuse_unless_started(before, event, error)
            _give_up(error, record)
            raise
        if record is not None:
            profiling.end_with(work, record, futures.line)
        if self._coalesced is not None:
            self._coalesced.append(work.pending)
        return work

    return method


class ProcessGroup(dist.ProcessGroup):
    is_plait = True
    """How the patches, which cannot import this class, know it."""

    def __init__(self, group: Group, store: dist.Store, name: str) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        # Without a C++ backend, a call that bypasses Python raises. A fake one would be silent.
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, None)
        self.group = group
        self._store = store
        self._name = name
        self._description = ""
        self.futures = Futures()
        self._coalesced: list[Pending | None] | None = None
        self._monitored_barriers = itertools.count()

    allreduce = _collective(calls.allreduce, "all_reduce", c10d.AllreduceOptions, 1)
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

    # The names in earlier releases of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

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
        record = profiling.begin(event, tensors) if _is_profiling() else None
        try:
            work = Work(call(calls.only(tensors), peer, tag=tag, async_op=True), tensors, None)
        except BaseException as error:
            _give_up(error, record)
            raise
        if record is not None:
            profiling.end_with(work, record, Line())
        if self._coalesced is not None:
            self._coalesced.append(work.pending)
        return work

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        try:
            if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
                raise UsageError(f"timeout={timeout!r} is not valid: expected a timedelta")
            number = next(self._monitored_barriers)
            monitored_barrier.run(self.group, number, seconds, wait_all_ranks)
        except Error as error:
            raise for_torch(error) from None

    def _get_backend(self, device: torch.device) -> Any:
        """From 2.14, `batch_isend_irecv` asks the backend of every group what it supports."""
        if torch.__version__ >= "2.14" and device.type == "cpu":
            return self
        return super()._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        parts, self._coalesced = self._coalesced or [], None
        return Work(Batch(parts), [], None)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group._set_timeout(timeout)

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        try:
            self.group.close()
        except Error as error:
            raise for_torch(error) from None
        finally:
            staging.write_finished()

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self.group._communicator.collectives

    # C++ looks these up by their C++ names.

    def getBackendName(self) -> str:
        return "plait"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
