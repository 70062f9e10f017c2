"""The collectives on buffers. Each is written once, for its blocking, `I` and `_init` forms."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from plait import _engine
from plait.calls.dispatch import KIND
from plait.calls.operands import Array
from plait.mpi import regions
from plait.mpi.base import Base
from plait.mpi.constants import ERR_COUNT, ERR_ROOT, IN_PLACE
from plait.mpi.context import Context
from plait.mpi.datatypes import Datatype
from plait.mpi.errors import invalid
from plait.mpi.exchange import exchange
from plait.mpi.operators import SUM, Op, check_alike
from plait.mpi.regions import Parts, Region, is_in_place, typed_blocks, varying_blocks, whole
from plait.mpi.requests import Persistent, Prequest, Request, Task
from plait.runtime.group import Group

P = ParamSpec("P")

_engine.mpi_classes(Base, Group, Datatype, Op, IN_PLACE)


class Call:
    """One collective on one rank, with what has to be copied back once it is done."""

    __slots__ = ("async_op", "context", "copies", "group", "rank", "size")

    def __init__(self, context: Context, group: Group, async_op: bool) -> None:
        self.context = context
        self.group = group
        self.rank = group.rank
        self.size = group.size
        self.async_op = async_op
        self.copies: list[Callable[[], None]] = []

    def is_root(self, root: int) -> bool:
        return checked_root(root, self.size) == self.rank

    def input(self, region: Region) -> Array:
        """Flat, since the ranks' datatypes may lay the same elements out in different ways."""
        data = region.data
        return region.copy() if type(data) is list else data

    def output(self, region: Region) -> Array:
        if type(data := region.data) is list:
            data = region.copy()
            self.copies.append(functools.partial(region.fill, data))
        elif region.packed:
            self.copies.append(region.unpack)
        return data  # type: ignore[no-any-return]

    def exchange(self, name: str, sent: Parts, received: Parts) -> Any:
        self.copies.append(received.region.unpack)
        return exchange(self.group, name, sent, received, self.async_op)

    def finish(self) -> None:
        for copy in self.copies:
            copy()


def checked_root(root: int, size: int) -> int:
    if not 0 <= (rank := operator.index(root)) < size:
        raise invalid(ERR_ROOT, f"root is {root}, but must be from 0 to {size - 1}")
    return rank


def forms(
    name: str, start: Callable[Concatenate[Call, P], Any], kind: str | None = None
) -> tuple[
    Callable[Concatenate[Any, P], None],
    Callable[Concatenate[Any, P], Request],
    Callable[..., Prequest],
]:
    """With a `kind`, the engine runs the first two itself if the buffers are plain."""

    def run(comm: Base, async_op: bool, args: Any, kwargs: Any) -> Task:
        group = comm._group
        call, before = Call(comm._live, group, async_op), group._communicator.collectives
        try:
            started = start(call, *args, **kwargs)
        except BaseException as error:
            group._refuse_unless_started(before, name, error)
            raise comm._report(error) from error.__cause__
        if not async_op:
            call.finish()
            return _DONE
        return Task(comm._state, started if type(started) is list else (started,), call.finish)

    def blocking(self: Base, /, *args: P.args, **kwargs: P.kwargs) -> None:
        run(self, False, args, kwargs)

    def nonblocking(self: Base, /, *args: P.args, **kwargs: P.kwargs) -> Request:
        return Request._of(run(self, True, args, kwargs))

    def persistent(self: Base, /, *args: Any, **kwargs: Any) -> Prequest:
        # The ranks may start their persistent calls in different orders, so each has its own group.
        own = Base._of(self._live.duplicate(self._group.subgroup(range(self._group.size))))
        kwargs.pop("info", None)
        args = regions.retained(args[: len(parameters)])
        kwargs = {key: regions.retained(value) for key, value in kwargs.items()}
        return Prequest._of(Persistent(lambda: run(own, True, args, kwargs)))

    first, *parameters = inspect.signature(start).parameters.values()
    signature = inspect.Signature([first.replace(name="self", annotation=first.empty), *parameters])
    names = name, f"I{name.lower()}", f"{name}_init"
    for form, own_name in zip((blocking, nonblocking, persistent), names, strict=True):
        form.__name__ = form.__qualname__ = own_name
        vars(form)["__signature__"] = signature
    if kind is None:
        return blocking, nonblocking, persistent
    terms = KIND[kind], name.endswith("v"), [each.name for each in parameters]
    return (
        functools.update_wrapper(_engine.mpi_method(*terms, blocking, None), blocking),
        functools.update_wrapper(_engine.mpi_method(*terms, nonblocking, _started), nonblocking),
        persistent,
    )


def _started(comm: Base, request: Any) -> Request:
    return Request._of(Task(comm._state, (request,)))


_DONE = Task(None)


def _check_block(own: Region, every: Region, size: int) -> None:
    if own.count * size != every.count:
        raise invalid(
            ERR_COUNT,
            f"one buffer has {own.count} of {own.element}, so with {size} ranks the other needs "
            f"{own.count * size}, not {every.count}",
        )


def _own_block(call: Call, every: Array) -> Array:
    length = len(every) // call.size
    return every[call.rank * length :][:length]


def _barrier(call: Call) -> Any:
    return call.group.barrier(async_op=call.async_op)


def _bcast(call: Call, buf: Any, root: int = 0) -> Any:
    is_root = call.is_root(root)
    region = whole(buf, writable=not is_root)
    data = call.input(region) if is_root else call.output(region)
    return call.group.broadcast(data, root=root, async_op=call.async_op)


def _gathered(call: Call, sendbuf: Any, recvbuf: Any) -> tuple[Array, Array]:
    target = whole(recvbuf, writable=True, blocks=call.size)
    if is_in_place(sendbuf):
        out = call.output(target)
        return _own_block(call, out), out
    source = whole(sendbuf, writable=False)
    target = target.like(source)
    _check_block(source, target, call.size)
    return call.input(source), call.output(target)


def _gather(call: Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
    if call.is_root(root):
        data, out = _gathered(call, sendbuf, recvbuf)
        return call.group.gather(data, root=root, out=out, async_op=call.async_op)
    data = call.input(whole(sendbuf, writable=False))
    return call.group.gather(data, root=root, async_op=call.async_op)


def _allgather(call: Call, sendbuf: Any, recvbuf: Any) -> Any:
    data, out = _gathered(call, sendbuf, recvbuf)
    return call.group.allgather(data, out=out, async_op=call.async_op)


def _scatter(call: Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
    if not call.is_root(root):
        data, out = None, call.output(whole(recvbuf, writable=True))
    elif is_in_place(recvbuf):
        data = call.input(whole(sendbuf, writable=False, blocks=call.size))
        own = _own_block(call, data)
        out = own if own.flags.writeable else own.copy()
    else:
        target = whole(recvbuf, writable=True)
        source = whole(sendbuf, writable=False, blocks=call.size).like(target)
        _check_block(target, source, call.size)
        data, out = call.input(source), call.output(target)
    return call.group.scatter(data, root=root, out=out, async_op=call.async_op)


def _alltoall(call: Call, sendbuf: Any, recvbuf: Any) -> Any:
    target = whole(recvbuf, writable=True, blocks=call.size)
    source = target if is_in_place(sendbuf) else whole(sendbuf, writable=False, blocks=call.size)
    data, out = call.input(source), call.output(target.like(source))
    return call.group.alltoall(data, out=out, async_op=call.async_op)


def _nothing(call: Call) -> Parts:
    return Parts.only(regions.joined(()), 0, call.size)


def _rooted(call: Call, own: Any, every: Any, root: int, *, gathers: bool) -> tuple[Parts, Parts]:
    """This rank's block, and the root's blocks."""
    blocks = _nothing(call)
    if call.is_root(root):
        blocks = varying_blocks(every, call.size, writable=gathers)
        if is_in_place(own):
            return _nothing(call), blocks.without(root)
    return Parts.only(whole(own, writable=not gathers), root, call.size), blocks


def _gatherv(call: Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
    sent, received = _rooted(call, sendbuf, recvbuf, root, gathers=True)
    return call.exchange(f"Gatherv with root {root}", sent, received)


def _scatterv(call: Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
    received, sent = _rooted(call, recvbuf, sendbuf, root, gathers=False)
    return call.exchange(f"Scatterv with root {root}", sent, received)


def _allgatherv(call: Call, sendbuf: Any, recvbuf: Any) -> Any:
    blocks = varying_blocks(recvbuf, call.size, writable=True)
    target, counts = blocks.region, blocks.counts
    source = blocks.block(call.rank) if is_in_place(sendbuf) else whole(sendbuf, writable=False)
    source = source.like(target)
    if source.count != counts[call.rank]:
        raise invalid(
            ERR_COUNT,
            f"rank {call.rank} sends {source.count} of {source.element}, "
            f"but the counts give it {counts[call.rank]}",
        )
    call.copies.append(target.unpack)
    data = call.input(source).view(target.element)
    return call.group.allgather(data, out=target.data, counts=counts, async_op=call.async_op)


def _exchanging(name: str, blocks: Callable[..., Parts]) -> Callable[[Call, Any, Any], Any]:
    def start(call: Call, sendbuf: Any, recvbuf: Any) -> Any:
        received = blocks(recvbuf, call.size, writable=True)
        sent = received if is_in_place(sendbuf) else blocks(sendbuf, call.size, writable=False)
        return call.exchange(name, sent, received)

    return start


def _combined(call: Call, sendbuf: Any, recvbuf: Any, op: Op) -> tuple[Array, dict[str, Any]]:
    """The input and the options of a reduction that gives this rank a whole result."""
    target = whole(recvbuf, writable=True)
    options = {"op": op._on_buffers(recvbuf, target), "async_op": call.async_op}
    if is_in_place(sendbuf):
        return call.output(target), options
    source = whole(sendbuf, writable=False)
    check_alike(source, target)
    return call.input(source), options | {"out": call.output(target)}


def _reduce(call: Call, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Any:
    if call.is_root(root):
        data, options = _combined(call, sendbuf, recvbuf, op)
        return call.group.reduce(data, root=root, **options)
    spec = recvbuf if is_in_place(sendbuf) else sendbuf
    source = whole(spec, writable=False)
    how = op._on_buffers(spec, source)
    return call.group.reduce(call.input(source), op=how, root=root, async_op=call.async_op)


def _reducing(method: str) -> Callable[..., Any]:
    def start(call: Call, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        data, options = _combined(call, sendbuf, recvbuf, op)
        return getattr(call.group, method)(data, **options)

    return start


def _reduce_scatter_block(call: Call, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
    if is_in_place(sendbuf):
        target = whole(recvbuf, writable=True, blocks=call.size)
        data = call.output(target)
        out = data[: len(data) // call.size]
    else:
        source = whole(sendbuf, writable=False, blocks=call.size)
        target = whole(recvbuf, writable=True)
        _check_block(target, source, call.size)
        data, out = call.input(source), call.output(target)
    how = op._on_buffers(recvbuf, target)
    return call.group.reduce_scatter(data, op=how, out=out, async_op=call.async_op)


def _reduce_scatter(
    call: Call, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
) -> Any:
    target = whole(recvbuf, writable=True)
    in_place = is_in_place(sendbuf)
    spec, source = (recvbuf, target) if in_place else (sendbuf, whole(sendbuf, writable=False))
    if recvcounts is not None:
        one = regions.Spec(spec, writable=False).datatype._live
        each = sum(piece.nbytes // piece.element.itemsize for piece in one.layout)
        counts = [n * each for n in regions.per_block(recvcounts, "recvcounts", call.size)]
    elif in_place:
        raise invalid(ERR_COUNT, "Reduce_scatter with IN_PLACE needs recvcounts")
    else:
        counts = call.group.allgather_object(target.count)
    out = call.output(target)
    data = out if in_place else call.input(source)
    out = out[: counts[call.rank]] if in_place else out.view(data.dtype) if not out.size else out
    how = op._on_buffers(spec, source)
    return call.group.reduce_scatter(data, op=how, out=out, counts=counts, async_op=call.async_op)


class Collectives(Base):
    __slots__ = ()

    Barrier, Ibarrier, Barrier_init = forms("Barrier", _barrier, "barrier")
    Bcast, Ibcast, Bcast_init = forms("Bcast", _bcast, "broadcast")
    Gather, Igather, Gather_init = forms("Gather", _gather, "gather")
    Gatherv, Igatherv, Gatherv_init = forms("Gatherv", _gatherv, "gather")
    Scatter, Iscatter, Scatter_init = forms("Scatter", _scatter, "scatter")
    Scatterv, Iscatterv, Scatterv_init = forms("Scatterv", _scatterv, "scatter")
    Allgather, Iallgather, Allgather_init = forms("Allgather", _allgather, "allgather")
    Allgatherv, Iallgatherv, Allgatherv_init = forms("Allgatherv", _allgatherv, "allgather")
    Alltoall, Ialltoall, Alltoall_init = forms("Alltoall", _alltoall, "alltoall")
    Alltoallv, Ialltoallv, Alltoallv_init = forms(
        "Alltoallv", _exchanging("Alltoallv", varying_blocks), "alltoall"
    )
    Alltoallw, Ialltoallw, Alltoallw_init = forms(
        "Alltoallw", _exchanging("Alltoallw", typed_blocks)
    )
    Reduce, Ireduce, Reduce_init = forms("Reduce", _reduce, "reduce")
    Allreduce, Iallreduce, Allreduce_init = forms("Allreduce", _reducing("allreduce"), "allreduce")
    Scan, Iscan, Scan_init = forms("Scan", _reducing("scan"), "scan")
    Exscan, Iexscan, Exscan_init = forms("Exscan", _reducing("exscan"))
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = forms(
        "Reduce_scatter_block", _reduce_scatter_block, "reduce_scatter"
    )
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = forms("Reduce_scatter", _reduce_scatter)
    barrier = Barrier
