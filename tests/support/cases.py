"""One collective call as data, with what NumPy says that it should give."""

import contextlib
import functools
import math
import os
from typing import NamedTuple

import ml_dtypes
import numpy as np

import plait.algorithms
from support.arrays import Guarded, values

IN_PLACE = ["allreduce", "reduce", "scan", "broadcast"]
WITH_COUNTS = ["allgather", "gather", "reduce_scatter", "scatter", "alltoall"]
COLLECTIVES = IN_PLACE + WITH_COUNTS
REDUCING = ["allreduce", "reduce", "scan", "reduce_scatter"]
MOVING = [name for name in COLLECTIVES if name not in REDUCING]
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
EVERY_CASE = bool(os.environ.get("PLAIT_TEST_EVERY_CASE"))

_OPERATORS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Case(NamedTuple):
    collective: str
    shape: tuple = (5,)
    """Of the array, or of one block where the collective has a block for each rank."""
    dtype: object = "float32"
    op: str = "sum"
    root: int = 0
    algorithm: object = None
    uneven: bool = False
    """Blocks have from no rows to twice those of `shape`."""
    layouts: tuple = ("contiguous",)
    """Dealt out in turn to the ranks' inputs and outputs."""
    out: bool = False
    async_op: bool = False
    seed: int = 0


def forms(collective, *, two_level=False):
    """Each algorithm with each value of `Case.uneven` that it serves; None is plait's choice."""
    names = [None, *plait.algorithms.names(collective)]
    if two_level:
        names = set(plait.algorithms.names(collective, by_host=True)) - {"multicast"}
    for name in sorted(names) if two_level else names:
        yield name, False
        if collective in WITH_COUNTS and (
            name is None or plait.algorithms.find(collective, name).uneven
        ):
            yield name, True


class Reference:
    """The inputs, options and results of a case on `size` ranks."""

    def __init__(self, case, size):
        self.case, self.size = case, size
        self.root = case.root % size

    def _rows(self, block, sender=0):
        rows = self.case.shape[0]
        if not self.case.uneven:
            return rows
        choices = (rows, 0, 2 * rows, 1, rows // 2, 0, rows + 1)
        return choices[(self.case.seed + block + 3 * sender) % len(choices)]

    def counts(self, sender=0):
        sender = sender if self.case.collective == "alltoall" else 0
        return [self._rows(block, sender) for block in range(self.size)]

    def input(self, rank):
        case, shape = self.case, self.case.shape
        if case.collective in ("allgather", "gather"):
            shape = (self._rows(rank), *shape[1:])
        elif case.collective in WITH_COUNTS:
            shape = (sum(self.counts(rank)), *shape[1:])
        op = case.op if case.collective in REDUCING else None
        return values(rank, shape, case.dtype, op, case.seed)

    def options(self, rank):
        case, options = self.case, {}
        if case.collective in REDUCING:
            options["op"] = case.op
        if case.collective in ROOTED:
            options["root"] = self.root
        if case.algorithm is not None:
            options["algorithm"] = case.algorithm
        if case.async_op:
            options["async_op"] = True
        if case.uneven and case.collective == "alltoall":
            options["send_counts"] = self.counts(rank)
            options["recv_counts"] = [self._rows(rank, sender) for sender in range(self.size)]
        elif case.uneven:
            options["counts"] = self.counts()
        return options

    def _reduced(self, ranks):
        result = functools.reduce(_OPERATORS[self.case.op], map(self.input, range(ranks)))
        return np.asarray(result / ranks if self.case.op == "avg" else result, self.case.dtype)

    def _block(self, array, rank, sender=0):
        counts = self.counts(sender)
        return array[sum(counts[:rank]) :][: counts[rank]]

    def result(self, rank):
        ranks = range(self.size)
        match self.case.collective:
            case "reduce" | "gather" if rank != self.root:
                return None
            case "allreduce" | "reduce":
                return self._reduced(self.size)
            case "scan":
                return self._reduced(rank + 1)
            case "broadcast":
                return self.input(self.root)
            case "reduce_scatter":
                return self._block(self._reduced(self.size), rank)
            case "scatter":
                return self._block(self.input(self.root), rank)
            case "allgather" | "gather":
                blocks = [self.input(sender) for sender in ranks]
            case "alltoall":
                blocks = [self._block(self.input(sender), rank, sender) for sender in ranks]
        return np.concatenate(blocks, dtype=self.case.dtype)  # or it would swap bytes


def assert_same(actual, expected, op=None):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    )
    if op is None:
        bits = f"V{actual.itemsize}"
        if actual.tobytes() == expected.tobytes():
            return
        wrong = actual.view(bits) != expected.view(bits)
    elif op == "avg":  # dividing and multiplying by the reciprocal may differ in the last bit
        tolerance = 2 * float(ml_dtypes.finfo(actual.dtype).eps)
        wide = expected.astype("complex128")
        wrong = ~(abs(actual.astype("complex128") - wide) <= tolerance * abs(wide))
    else:
        wrong = actual != expected
    where = np.flatnonzero(wrong)
    assert where.size == 0, (
        f"{where.size} of {actual.size} elements are wrong, from {where[0]} to {where[-1]}: "
        f"got {actual.ravel()[where[:4]]}, expected {expected.ravel()[where[:4]]}"
    )


def by_turns(cases, turn=0, among=2):
    """One turn's share of a loop's cases, or all of them under PLAIT_TEST_EVERY_CASE."""
    return list(cases)[slice(None) if EVERY_CASE else slice(turn % among, None, among)]


@contextlib.contextmanager
def naming(case):
    """Say in any failure which case of a loop it was."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in {case}")
        raise


class Call:
    """One rank's part in a case: `issue` it, then `verify` it."""

    def __init__(self, g, case):
        self.g, self.case = g, case
        self.reference = reference = Reference(case, g.size)
        self.expected = reference.result(g.rank)
        self.input = self.output = None
        if case.collective != "scatter" or g.rank == reference.root:
            self.input = Guarded(reference.input(g.rank), self._layout(0))
            self.input.array.flags.writeable = case.collective in IN_PLACE and not case.out
        if self.expected is not None and (case.out or self.input is None):
            stale = values(g.size, self.expected.shape, case.dtype, None, case.seed)
            self.output = Guarded(stale, self._layout(1))
        elif case.out:  # off the root there is no result, and so no need of `out`
            self.input.array.flags.writeable = case.collective in IN_PLACE

    def _layout(self, shift):
        return self.case.layouts[(self.g.rank + shift) % len(self.case.layouts)]

    def issue(self, **options):
        options |= self.reference.options(self.g.rank)
        if self.output:
            options["out"] = self.output.array
        with naming(self.case):
            x = self.input and self.input.array
            self.returned = getattr(self.g, self.case.collective)(x, **options)
        return self

    def verify(self):
        with naming(self.case):
            result = self.returned.wait() if self.case.async_op else self.returned
            in_place = self.case.collective in IN_PLACE and not self.output
            if self.expected is None:
                assert result is None, "a rank without a result must get None"
            else:
                if target := self.input if in_place else self.output:
                    assert result is target.array, "the call must return the array that it wrote"
                op = self.case.op if self.case.collective in REDUCING else None
                assert_same(result, self.expected, op)
            if self.input and (self.expected is None or not in_place):
                with naming("the input, which must not change"):
                    assert_same(self.input.array, self.reference.input(self.g.rank))
            for buffer in filter(None, (self.input, self.output)):
                assert buffer.surroundings_are_intact(), "memory outside the view was written"


def check(g, cases):
    """Run each case with data of its own, so that nothing left by one can pass for the next."""
    for seed, case in enumerate(cases):
        Call(g, case._replace(seed=seed)).issue().verify()


def assert_usable(g):
    check(g, [*(Case(name, root=-1) for name in COLLECTIVES), Case("allreduce", (70_001,))])
    g.barrier()


def block_for(total_bytes, collective, size, dtype="float32"):
    """An odd `Case.shape` whose whole vector has about that many bytes."""
    blocks = size if collective in WITH_COUNTS else 1
    return (math.ceil(total_bytes / np.dtype(dtype).itemsize / blocks) | 1,)
