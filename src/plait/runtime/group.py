"""The calls that users make."""

from __future__ import annotations

import _thread
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from plait.calls import blocks, options
from plait.calls.blocks import Blocks
from plait.calls.operands import Array, Operand
from plait.cost.candidate import Candidate
from plait.errors import UsageError
from plait.runtime import request
from plait.runtime.job import Job
from plait.runtime.methods import collective as _collective
from plait.runtime.methods import fast as _fast
from plait.runtime.request import Receipt, Request
from plait.schedule import Custom, Schedule
from plait.schedule.steps import CALLERS_BUFFERS
from plait.topology.topology import MAX_RANKS, Topology

if TYPE_CHECKING:
    from datetime import timedelta

Seconds: TypeAlias = "float | timedelta | None"
Algorithm: TypeAlias = str | Candidate | None
Counts: TypeAlias = Iterable[int] | None

_NO_DATA = Operand(np.empty(0, np.uint8), "x", writable=False)
_NO_OP = object()
_VOTE = np.dtype([("joins", "?"), ("color", "i8"), ("key", "i8")])
_INT64 = -(1 << 63), (1 << 63) - 1


class Group:
    """Ranks that communicate. `plait.init` and `plait.spawn` give the first group.

    An array is anything with the buffer protocol or DLPack, or a CPU tensor, with any strides. A
    list of arrays counts as one flat array. All ranks make the same collective calls in the same
    order, and each call takes these options:

    - ``out``: where the result goes, in any shape with the right number of elements. The input
      is then left alone.
    - ``algorithm``: a built-in's name, or a `Schedule`.
    - ``timeout``: seconds, instead of the group's.
    - ``async_op``: if true, the call returns a `Request` at once.
    """

    __slots__ = (
        "__weakref__",
        "_calls",
        "_communicator",
        "_identity",
        "_job",
        "_members",
        "_offspring",
        "parent_ranks",
        "rank",
        "size",
    )

    def __init__(
        self, job: Job, identity: int, members: Sequence[int], parent_ranks: Iterable[int]
    ) -> None:
        self._communicator, self._calls = job.open(identity, members)
        self._job = job
        self._identity = identity
        self._members = members
        self._offspring: dict[object, int] = {}
        self.rank: int = self._calls.rank
        self.size: int = len(members)
        self.parent_ranks: list[int | None] = list(parent_ranks)
        """The rank that each member has in the group that this one was made from, if it has one."""

    def __repr__(self) -> str:
        return f"<plait.Group: rank {self.rank} of {self.size}>"

    @property
    def topology(self) -> Topology:
        """What the group's algorithms are chosen for: the setting's, or else an assumed one."""
        return self._calls.topology

    @property
    def newcomers(self) -> list[int]:
        """The ranks that came in by the `grow` that made this group."""
        return [rank for rank, before in enumerate(self.parent_ranks) if before is None]

    def __reduce__(self) -> str:
        raise UsageError("a group belongs to its process, and cannot be pickled or copied")

    @_fast
    @_collective
    def allreduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` in place, and return it.

        `op` is sum, prod, min, max, avg, band, bor, bxor, or one of Adasum's: adasum, ring_adasum,
        sum_adasum or avg_adasum. Those weigh each array of a list by itself.
        """
        data = blocks.whole(x, out)
        return self._run("allreduce", data, op, 0, algorithm, timeout, async_op)

    @_fast
    @_collective
    def reduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        root: int = 0,
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` in place on the root. The others keep theirs, and get None."""
        root = options.rank(root, "root", self.size)
        data = blocks.whole(x, out, has_output=self.rank == root)
        return self._run("reduce", data, op, root, algorithm, timeout, async_op)

    @_fast
    @_collective
    def scan(
        self,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of ranks 0 to this one in place, and return it."""
        return self._run("scan", blocks.whole(x, out), op, 0, algorithm, timeout, async_op)

    @_fast
    @_collective
    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Give every rank the root's `x` in place, and return it. The root's may be read-only."""
        root = options.rank(root, "root", self.size)
        data = blocks.spread(x, out) if self.rank == root else blocks.whole(x, out, has_input=False)
        return self._run("broadcast", data, _NO_OP, root, algorithm, timeout, async_op)

    @_fast
    @_collective
    def allgather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: Counts = None,
        stack: bool = False,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return every rank's `x`, joined along axis 0, or with `stack` along a new one.

        `counts` gives each rank's number of rows, if they differ.
        """
        data = blocks.gathered(x, out, counts, stack, self.rank, self.size)
        return self._run("allgather", data, _NO_OP, 0, algorithm, timeout, async_op)

    @_fast
    @_collective
    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        counts: Counts = None,
        stack: bool = False,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """As `allgather` on the root. The other ranks get None."""
        root = options.rank(root, "root", self.size)
        data = blocks.gathered(
            x, out, counts, stack, self.rank, self.size, has_output=self.rank == root
        )
        return self._run("gather", data, _NO_OP, root, algorithm, timeout, async_op)

    @_fast
    @_collective
    def reduce_scatter(
        self,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        counts: Counts = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x`, and return this rank's part of axis 0.

        The parts are equal unless `counts` gives each one's number of rows.
        """
        data = blocks.scattered(x, out, counts, self.rank, self.size)
        return self._run("reduce_scatter", data, op, 0, algorithm, timeout, async_op)

    @_fast
    @_collective
    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        counts: Counts = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's part of axis 0 of the root's `x`. Other ranks pass None, and `out`."""
        root = options.rank(root, "root", self.size)
        if self.rank == root or (out is None and x is not None):
            data = blocks.scattered(x, out, counts, self.rank, self.size)
        else:
            data = blocks.dealt_to(out, counts, self.rank, self.size)
        return self._run("scatter", data, _NO_OP, root, algorithm, timeout, async_op)

    @_fast
    @_collective
    def alltoall(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Send each rank its part of axis 0 of `x`, and return the parts received, joined.

        The parts are equal unless every rank gives the rows that it sends and that it receives.
        """
        data = blocks.exchanged(x, out, send_counts, recv_counts, self.rank, self.size)
        return self._run("alltoall", data, _NO_OP, 0, algorithm, timeout, async_op)

    @_fast
    @_collective
    def barrier(
        self, *, algorithm: Algorithm = None, timeout: Seconds = None, async_op: bool = False
    ) -> Any:
        """Return once every rank has called it."""
        return self._run(
            "barrier", Blocks(_NO_DATA, None, 0), _NO_OP, 0, algorithm, timeout, async_op
        )

    @_collective
    def custom(
        self,
        schedule: Schedule,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Run a schedule of a `Custom` collective, and return the pieces that this rank then holds.

        `x` is the pieces that it holds before, joined along axis 0. A rank that holds none passes
        None and `out`; if it is to hold none either, `out` is any array like one piece.
        """
        if not isinstance(schedule, Schedule) or not isinstance(schedule.definition, Custom):
            raise UsageError(f"expected a schedule of a Custom collective, not {schedule!r}")
        definition = schedule.definition
        definition.check_group(self.size, 0)
        if op == "avg":
            raise UsageError("a custom collective has no op 'avg': its pieces may differ in terms")
        given, taken = (definition.held(b, self.rank, self.size, 0) for b in CALLERS_BUFFERS)
        data = blocks.pieces(x, out, given, taken)
        op_if_any = op if definition.reduces else _NO_OP
        return self._run(definition.name, data, op_if_any, 0, schedule, timeout, async_op)

    @_fast
    def send(
        self,
        x: Any,
        destination: int,
        *,
        tag: int = 0,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Send `x` to a rank. Up to 64 KiB, this returns without waiting for the receive."""
        peer = options.rank(destination, "destination", self.size)
        data = Operand(x, "x", writable=False)
        operation = self._calls.transfer("send", data, peer, tag, timeout, bool(async_op))
        return Request(operation, self, None) if async_op else None

    @_fast
    def recv(
        self,
        x: Any,
        source: int | None = None,
        *,
        tag: int = 0,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `x` from the next message with this tag, and return its source. None takes any."""
        peer = None if source is None else options.rank(source, "source", self.size)
        data = Operand(x, "x", writable=True)
        operation = self._calls.transfer("recv", data, peer, tag, timeout, bool(async_op))
        return Receipt(operation, self, -1) if async_op else operation.source()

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

    def _set_timeout(self, timeout: float | timedelta) -> None:
        self._communicator.set_timeout(options.timeout(timeout) or self._job.settings.timeout)

    @_collective
    def shared(self, shape: Any, dtype: Any = "float64", *, timeout: Seconds = None) -> Array:
        """Return a NumPy array of zeros whose memory is the same for the ranks of one host.

        All ranks call it, with the same shape and dtype. It lives until the last of them drops it.
        """
        from plait.runtime import host_array

        allgather = functools.partial(self.allgather, timeout=timeout)
        own = host_array.Participant(
            self._job, self._members, self.rank, self._communicator, allgather
        )
        return host_array.create(own, shape, dtype)

    @_collective
    def split(self, color: int | None, *, key: int = 0, timeout: Seconds = None) -> Group | None:
        """Return the group of the ranks with this color, ordered by `key` and then by rank.

        All ranks call it. A color of None joins no group.
        """
        number = 0 if color is None else options.integer(color, "color", *_INT64)
        vote = np.array([(color is not None, number, options.integer(key, "key", *_INT64))], _VOTE)
        votes = self.allgather(vote, timeout=timeout)
        if color is None:
            return None
        ranks = np.flatnonzero(votes["joins"] & (votes["color"] == number))
        ranks = ranks[np.argsort(votes["key"][ranks], kind="stable")].tolist()
        return self._child(ranks, ("split", self._communicator.collectives, number))

    def subgroup(self, ranks: Iterable[int]) -> Group:
        """Return the group of these ranks, in this order. Only they call it, and none waits."""
        if not isinstance(ranks, Iterable):
            raise UsageError(f"ranks must be a list of ranks, not {ranks!r}")
        chosen = tuple(options.rank(rank, "a rank of the subgroup", self.size) for rank in ranks)
        if len(set(chosen)) != len(chosen):
            raise UsageError(f"a rank appears twice in {list(chosen)}")
        if self.rank not in chosen:
            raise UsageError(
                f"rank {self.rank} is not in {list(chosen)}; only members call subgroup"
            )
        return self._child(chosen, ("subgroup", self._count(chosen)))

    def shrink(self, *, timeout: Seconds = None) -> Group:
        """Return the group of the survivors, renumbered in order. All of them call it.

        They agree on its members. A rank that is silent for `timeout` is left out.
        """
        patience = options.timeout(timeout) or self._job.settings.timeout
        if departed := self._communicator.departed():
            self._communicator.abort(departed, "exited")  # frees ranks that still wait
        return self._child(self._survivors(patience), ("shrink", self._count("shrink")))

    @_collective
    def grow(self, n: int = 1, *, timeout: Seconds = None) -> Group:
        """Wait for `n` processes to `plait.join` any member, and return the group with them last.

        All ranks call it. If too few come within `timeout`, `Timeout` leaves this group usable.
        """
        wanted = options.integer(n, "n", 0, MAX_RANKS - self.size)
        patience = options.timeout(timeout) or self._job.settings.timeout
        larger: Group = self._job.grow(self, wanted, patience)
        return larger

    def _survivors(self, patience: float) -> list[int]:
        from plait.runtime.recovery import Survivors

        with self._child(range(self.size), ("survivors", self._count("survivors"))) as talk:
            communicator, calls = talk._communicator, talk._calls
            return Survivors(communicator, calls, self.rank, self.size, patience).agree()

    def _count(self, what: object) -> int:
        self._offspring[what] = self._offspring.get(what, 0) + 1
        return self._offspring[what]

    def _child(self, ranks: Sequence[int], occasion: tuple[object, ...]) -> Group:
        import hashlib

        if not self._job.is_open(self._communicator):
            raise UsageError("the group is closed")
        lineage = repr((self._identity, list(ranks), occasion)).encode()
        identity = int.from_bytes(hashlib.blake2b(lineage, digest_size=8).digest())
        return Group(self._job, identity, [self._members[rank] for rank in ranks], ranks)

    @property
    def address(self) -> str:
        """Names this process to `plait status` and to a newcomer. It holds no secret."""
        return self._job.door.address

    def stats(self) -> dict[str, Any]:
        """Count this group's calls, bytes and datagrams, and name its last algorithm."""
        return self._job.stats(self._communicator, self._members)

    def abort(self) -> None:
        """Break the group: every call on it, now or later, on every rank, raises `PeerError`."""
        self._communicator.abort([self.rank], "aborted")

    def close(self) -> None:
        """Finish the calls in flight, cancel unmatched receives, and leave the group.

        Then raise the error of a dropped request that has failed, if there is one.
        """
        self._job.close(self._communicator, finish=True)
        request.release_finished()
        self._communicator.raise_unreported(at_exit=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            self._job.close(self._communicator, finish=False, failed=not is_clean_exit)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not hasattr(self, "_job") or finalizing():
            return
        # With no caller the program has ended, and the exit handler knows better how.
        if sys._getframe().f_back or _thread.get_native_id() != os.getpid():
            self._job.close(self._communicator, finish=False)
