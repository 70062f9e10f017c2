"""The collectives on arrays and scalars."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from plait.calls import blocks, options, reductions, scalars, unknown_counts
from plait.calls.blocks import Blocks
from plait.calls.operands import Operand
from plait.calls.reductions import Operator
from plait.errors import UsageError
from plait.runtime.member import _NO_OP, Algorithm, Counts, Member, Seconds
from plait.runtime.methods import collective as _collective
from plait.runtime.methods import fast as _fast
from plait.schedule import Custom, Schedule
from plait.schedule.steps import CALLERS_BUFFERS

_NO_DATA = Operand(np.empty(0, np.uint8), "x", writable=False)


class Collectives(Member):
    __slots__ = ()

    @_fast
    @_collective
    def allreduce(
        self,
        x: Any,
        *,
        op: Operator = "sum",
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` in place, and return it.

        `op` is sum, prod, min, max, avg, band, bor, bxor, land, lor, lxor, minloc, maxloc, a
        function of two arrays, or one of Adasum's: adasum, ring_adasum, sum_adasum or avg_adasum.
        Those weigh each array of a list by itself. A scalar gives a scalar.

        - land, lor and lxor give 0 or 1.
        - minloc and maxloc return the values and the ranks that they came from. Of equal values the
          lowest place wins, and NaN beats any number.
        - A function gets two NumPy arrays in the shape of `x`, or two scalars, and may overwrite
          either. Each rank gathers all terms and folds them, so `algorithm` names an allgather's.
        """
        return self._reduce("allreduce", x, op, out, 0, None, algorithm, timeout, async_op)

    @_fast
    @_collective
    def reduce(
        self,
        x: Any,
        *,
        op: Operator = "sum",
        root: int = 0,
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` in place on the root. The others keep theirs, and get None."""
        root = options.rank(root, "root", self.size)
        return self._reduce("reduce", x, op, out, root, None, algorithm, timeout, async_op)

    @_fast
    @_collective
    def scan(
        self,
        x: Any,
        *,
        op: Operator = "sum",
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of ranks 0 to this one in place, and return it."""
        return self._reduce("scan", x, op, out, 0, None, algorithm, timeout, async_op)

    @_fast
    @_collective
    def exscan(
        self,
        x: Any,
        *,
        op: Operator = "sum",
        out: Any = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of the ranks below this one in place. Rank 0 gets None.

        It has no avg. Its algorithms are direct, doubling and chain, and the cost model has no say.
        """
        return self._reduce("exscan", x, op, out, 0, None, algorithm, timeout, async_op)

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
        held = scalars.held(x) if scalars.is_scalar(x) else x
        if self.rank == root:
            data = blocks.spread(held, out)
        else:
            data = blocks.whole(held, out, has_input=False)
        if held is not x and out is None:
            data.finish = lambda: scalars.like(x, held)
        return self._run("broadcast", data, _NO_OP, root, algorithm, timeout, async_op)

    @_fast
    @_collective
    def allgather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: Counts | Literal["auto"] = None,
        stack: bool = False,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return every rank's `x`, joined along axis 0, or with `stack` along a new one.

        `counts` gives each rank's number of rows, if they differ. With "auto", the ranks first
        tell each other, which blocks even with `async_op`.
        """
        if unknown_counts.is_auto(counts):
            return self.allgather(
                x,
                out=out,
                counts=self._share_rows("allgather", x, timeout),
                stack=stack,
                algorithm=algorithm,
                timeout=timeout,
                async_op=async_op,
            )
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
        counts: Counts | Literal["auto"] = None,
        stack: bool = False,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """As `allgather` on the root. The other ranks get None."""
        root = options.rank(root, "root", self.size)
        if unknown_counts.is_auto(counts):
            return self.gather(
                x,
                root=root,
                out=out,
                counts=self._share_rows("gather", x, timeout),
                stack=stack,
                algorithm=algorithm,
                timeout=timeout,
                async_op=async_op,
            )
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
        op: Operator = "sum",
        out: Any = None,
        counts: Counts = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x`, and return this rank's part of axis 0.

        The parts are equal unless `counts` gives each one's number of rows. With a function as
        `op`, axis 0 is cut first, so this takes the memory of one array where `allreduce` takes
        that of all.
        """
        return self._reduce("reduce_scatter", x, op, out, 0, counts, algorithm, timeout, async_op)

    @_fast
    @_collective
    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        counts: Counts | Literal["auto"] = None,
        algorithm: Algorithm = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's part of axis 0 of the root's `x`. Other ranks pass None, and `out`.

        With ``counts="auto"`` the root's `x` is a list of an array a rank, or one array to share as
        evenly as can be, and only a structured dtype needs `out`.
        """
        root = options.rank(root, "root", self.size)
        if unknown_counts.is_auto(counts):
            parts = unknown_counts.Parts(x, self.size, is_root=self.rank == root)
            self.broadcast(parts.description, root=root, timeout=timeout)
            return self._scatter_parts(parts, out, root, algorithm, timeout, async_op)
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

        The parts are equal unless every rank gives the rows that it sends. Without `recv_counts`,
        the ranks first tell each other those, which blocks. All ranks give the same keywords.
        """
        if send_counts is not None and recv_counts is None:
            sent = options.counts(send_counts, "send_counts", self.size)
            told = self.alltoall(unknown_counts.as_message("alltoall", sent), timeout=timeout)
            return self.alltoall(
                x,
                out=out,
                send_counts=sent,
                recv_counts=unknown_counts.read(told),
                algorithm=algorithm,
                timeout=timeout,
                async_op=async_op,
            )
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

    def _reduce(
        self,
        name: str,
        x: Any,
        op: Operator,
        out: Any,
        root: int,
        counts: Counts,
        algorithm: Algorithm,
        timeout: Seconds,
        async_op: bool,
    ) -> Any:
        shares = None if counts is None else options.counts(counts, "counts", self.size)
        reduction = reductions.Reduction(name, self.rank, self.size, root, shares)
        if callable(op):
            carrier, data = reduction.by_function(x, out, op)
            return self._run(carrier, data, _NO_OP, root, algorithm, timeout, async_op)
        return self._run(
            name, reduction.by_name(x, out, op), op, root, algorithm, timeout, async_op
        )

    def _share_rows(self, name: str, x: Any, timeout: Seconds) -> list[int]:
        own = unknown_counts.as_message(name, [blocks.rows_of(x)])
        return unknown_counts.read(self.allgather(own, timeout=timeout))

    @_collective
    def _scatter_parts(
        self,
        parts: unknown_counts.Parts,
        out: Any,
        root: int,
        algorithm: Algorithm,
        timeout: Seconds,
        async_op: bool,
    ) -> Any:
        data = parts.blocks(out, self.rank)
        return self._run("scatter", data, _NO_OP, root, algorithm, timeout, async_op)
