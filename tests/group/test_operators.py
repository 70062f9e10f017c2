"""Scalars, the rarer operators and types, the exclusive scan, and counts that few ranks know."""

import functools
import math

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal
from support.cases import assert_usable, naming
from support.errors import raises

import plait


def assert_is(actual, expected):
    assert (type(actual), actual) == (type(expected), expected)


def reduce_scalars(g):
    n, last = g.size, g.size - 1
    for _ in range(2):  # the second time on the fast path
        for kind in float, int, complex, np.float64, np.float32, np.int8, np.longdouble:
            assert_is(g.allreduce(kind(2)), kind(2 * n))
            assert_is(g.allreduce(kind(2), async_op=True).wait(), kind(2 * n))
            assert_is(g.scan(kind(2), op="prod"), kind(2 ** (g.rank + 1)))
            assert_is(g.exscan(kind(2)), kind(2 * g.rank) if g.rank else None)
            assert_is(g.reduce(kind(2), root=last), kind(2 * n) if g.rank == last else None)
            assert_is(g.broadcast(kind(g.rank), root=last), kind(last))
            assert g.allgather(kind(g.rank)).tolist() == list(range(n))
        assert_is(g.allreduce(True), n)
        assert_is(g.allreduce(g.rank == last, op="lor"), True)
        assert_is(g.allreduce(g.rank, op="avg"), last / 2)
        assert g.allreduce(np.ones(3) @ np.ones(3) if g.rank else 3.0) == 3 * n
        assert g.allreduce(1.5, out=np.zeros(1)).tolist() == [1.5 * n]
        assert_is(g.allreduce(-(2**63), op="min"), -(2**63))
        assert_is(g.allreduce(6 * (g.rank + 1), op=math.gcd), 6)
        assert g.allreduce(float(g.rank == last), op="maxloc") == (1.0, last)
        for value, op in [(2**63, "max"), *[(2**62, "sum"), (2**32, "prod")] * (n > 1)]:
            with raises(plait.UsageError, "int64"):
                g.allreduce(value, op=op)


def check_every_reduction(g, make, op, fold):
    """`make(rank)` has 2 * size rows, and `fold` gives the result from a list of those."""
    terms = [make(rank) for rank in range(g.size)]
    whole, last = fold(terms), g.size - 1
    counts = [0] * last + [2 * g.size]
    for name, options, expected in [
        ("allreduce", {}, whole),
        ("reduce", {"root": last}, whole if g.rank == last else None),
        ("scan", {}, fold(terms[: g.rank + 1])),
        ("exscan", {}, fold(terms[: g.rank]) if g.rank else None),
        ("reduce_scatter", {}, whole[2 * g.rank : 2 * g.rank + 2]),
        ("reduce_scatter", {"counts": counts}, whole[: counts[g.rank]]),
    ]:
        with naming((name, op, whole.dtype)):
            call = functools.partial(getattr(g, name), op=op, **options)
            for _ in range(2):
                result = call(x := make(g.rank))
                assert_array_equal(result, expected, strict=True)
                assert result is x or expected is None or name == "reduce_scatter"
            out = None if expected is None else np.zeros((*expected.shape, 2), whole.dtype)[..., 0]
            if out is not None or name == "exscan":
                x = make(g.rank)
                assert call(x, out=out, async_op=True).wait() is out
                assert_array_equal(out, expected)
                assert_array_equal(x, terms[g.rank])
            else:
                assert call(make(g.rank), async_op=True).wait() is None


def reduce_arrays(g):
    def numbers(dtype, shape=(37,)):
        def make(rank):
            return np.random.default_rng(rank).integers(-2, 3, (2 * g.size, *shape)).astype(dtype)

        return make

    for op, ufunc in ("land", np.logical_and), ("lor", np.logical_or), ("lxor", np.logical_xor):
        for dtype in "?", "i1", "u8":
            check_every_reduction(
                g, numbers(dtype), op, lambda t, f=ufunc: f.reduce(t).astype(t[0].dtype)
            )

    tiny = np.finfo(np.longdouble).eps * 64  # which a double would lose
    for dtype, unit in (np.longdouble, 1), (np.clongdouble, 1 + 1j):
        for op, ufunc in ("sum", np.add), ("min", np.minimum), ("max", np.maximum):
            check_every_reduction(
                g, lambda r, d=dtype, u=unit: numbers(d)(r) * u + tiny, op, ufunc.reduce
            )
        check_every_reduction(
            g, lambda r, d=dtype, u=unit: numbers(d)(r) * u, "prod", np.multiply.reduce
        )
        assert g.allreduce(np.ones(1, dtype), op="avg") == 1
    assert len({x.tobytes() for x in g.allgather(g.allreduce(np.full(1, tiny)))[:, None]}) == 1

    for op, sign in ("minloc", 1), ("maxloc", -1):

        def best(terms, sign=sign):
            stack = np.stack(terms)
            order = np.lexsort((stack["at"], sign * stack["v"].astype(float)), axis=0)
            return np.take_along_axis(stack, order[:1], 0)[0]

        for kind in "f4", "i2", "u4", "g":

            def pairs(rank, kind=kind):
                x = np.zeros((2 * g.size, 37), np.dtype([("v", kind), ("at", "i4")], align=True))
                x["v"], x["at"] = numbers(kind)(rank), 100 - rank
                return x

            check_every_reduction(g, pairs, op, best)
    x = np.array([g.rank, 5, np.nan if g.rank == g.size - 1 else 0], "float32")
    found, ranks = g.allreduce(x, op="maxloc")
    assert found is x
    assert_array_equal(x, [g.size - 1, 5, np.nan])
    assert ranks.tolist() == [g.size - 1, 0, g.size - 1]

    # It does not commute, and needs whole matrices.
    check_every_reduction(
        g, numbers("i8", (3, 3)), np.matmul, functools.partial(functools.reduce, np.matmul)
    )
    parts = g.allreduce([np.ones(2), np.ones((2, 2))], op=lambda a, b: np.add(a, b, out=b))
    assert [part.tolist() for part in parts] == [[g.size] * 2, [[g.size] * 2] * 2]

    for algorithm in None, "direct", "doubling", "chain":
        assert g.exscan(np.float16(1), algorithm=algorithm) == (g.rank or None)
        x = np.arange(100_000.0)
        g.exscan(x, algorithm=algorithm)
        assert_array_equal(x, np.arange(100_000.0) * max(g.rank, 1))


def go_wrong(g):
    x = np.ones(2)
    for words, call in [
        ("land", lambda: g.allreduce(x, op="land")),
        ("complex128", lambda: g.allreduce(1j, op="minloc")),
        ("two fields", lambda: g.allreduce(np.zeros(1, "f8,f8"), op="minloc")),
        ("avg", lambda: g.exscan(x, op="avg")),
        ("chain", lambda: g.exscan(x, algorithm="ring")),
    ]:
        with raises(plait.UsageError, words):
            call()
    if g.size == 1:
        return
    request = g.allreduce(x, op=lambda a, b: None, async_op=True)
    for _ in range(2):
        with raises(plait.UsageError, "returned None"):
            request.wait()
    for first, others in [
        (lambda: g.allgather(x), lambda: g.allreduce(x, op=np.add)),
        (lambda: g.scan(x, op=np.add), lambda: g.allreduce(x, op=np.add)),
        (lambda: g.scan(x, algorithm="direct"), lambda: g.exscan(x)),
        (lambda: g.allgather(2), lambda: g.allgather(x, counts="auto")),
    ]:
        with raises(plait.MismatchError):
            first() if g.rank == 0 else others()
    with raises(plait.MismatchError if g.rank else plait.UsageError, "out has 1 elements"):
        g.allgather(x, counts="auto", out=None if g.rank else np.zeros(1))


def learn_counts(g):
    last = g.size - 1
    for dtype in "i2", ">f8", ml_dtypes.bfloat16:
        parts = [np.full((rank * 2 % 3, 2), rank).astype(dtype) for rank in range(g.size)]
        own, joined = parts[g.rank], np.concatenate(parts, dtype=dtype)
        assert_array_equal(g.allgather(own, counts="auto"), joined, strict=True)
        gathered = g.gather(own, root=last, counts="auto", async_op=True).wait()
        assert_array_equal(gathered, joined if g.rank == last else None)
        dealt = g.scatter(parts if g.rank == last else None, root=last, counts="auto")
        assert_array_equal(dealt, own, strict=True)
    x = np.arange(2 * g.size + 1)
    out = np.zeros_like(share := np.array_split(x, g.size)[g.rank])
    assert g.scatter(x, counts="auto", out=out) is out
    assert_array_equal(out, share)
    counts = [(g.rank + peer) % 3 for peer in range(g.size)]
    received = g.alltoall(np.full(sum(counts), g.rank), send_counts=counts)
    assert_array_equal(received, np.repeat(range(g.size), counts))


def test_scalars_operators_and_unknown_counts(job):
    for work in reduce_scalars, reduce_arrays, go_wrong, learn_counts, assert_usable:
        job.run(work)


def test_slices_never_cut_an_element(launch):
    def work(g):
        with raises(plait.UsageError, "PLAIT_SLICE_BYTES"):
            g.allreduce(np.ones(3, np.clongdouble), op="prod")
        assert (g.allreduce(np.ones(3, np.longdouble)) == 2).all()

    launch(2, slice_bytes=16).run(work)
