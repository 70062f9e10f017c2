"""Ranks that disagree all raise, say who gave what, and can go on."""

import time
from itertools import product

import numpy as np
import pytest
from support.arrays import values
from support.cases import COLLECTIVES, ROOTED, Call, Case, assert_usable, check, forms, naming
from support.errors import raises

import plait

LARGE = 1_200_000


def ones(count, dtype="float32"):
    return np.ones(count, dtype)


def differences(g, n):
    """Name: the usual call, the odd rank's call, and words that the message must have."""

    def usual(**options):
        return g.allreduce(ones(n), **options)

    uneven, other = [n] * g.size, [n - 1, n + 1, *[n] * (g.size - 2)]
    return {
        "count": (usual, lambda: g.allreduce(ones(n // 2)), f"count={n}", f"count={n // 2}"),
        "empty": (usual, lambda: g.allreduce(ones(0)), f"count={n}", "count=0"),
        "size class": (usual, lambda: g.allreduce(ones(LARGE + 3 - n)), f"count={LARGE + 3 - n}"),
        "dtype": (usual, lambda: g.allreduce(ones(n, "int32")), "dtype=float32", "dtype=int32"),
        "same bytes": (usual, lambda: g.allreduce(ones(n // 2, "float64")), "dtype=float64"),
        "moved dtype": (
            lambda: g.broadcast(ones(n, "S4")),
            lambda: g.broadcast(ones(n, "U1")),
            "broadcast",
        ),
        "operator": (usual, lambda: usual(op="max"), "op=sum", "op=max"),
        "average": (usual, lambda: usual(op="avg"), "op=sum", "op=avg"),
        "kind": (usual, lambda: g.allgather(ones(n)), "allreduce", "allgather"),
        "barrier": (usual, g.barrier, "allreduce", "barrier"),
        "split": (usual, lambda: g.split(0), "allreduce"),
        "both only send": (
            lambda: g.gather(ones(n), root=0),
            lambda: g.broadcast(ones(n), root=g.rank),
            "gather",
            "broadcast",
        ),
        "algorithm": (
            lambda: usual(algorithm="ring"),
            lambda: usual(algorithm="direct"),
            "algorithm=ring",
            "algorithm=direct",
        ),
        "counts of one total": (
            lambda: g.reduce_scatter(ones(n * g.size), counts=uneven),
            lambda: g.reduce_scatter(ones(n * g.size), counts=other),
            "reduce_scatter",
        ),
        "asynchronous": (
            lambda: usual(async_op=True).wait(),
            lambda: usual(op="min", async_op=True).wait(),
            "op=min",
        ),
    }


@pytest.mark.parametrize("count", [1024, LARGE])
@pytest.mark.parametrize(("size", "odd"), [(2, 1), (3, 1), (5, 0)])
@pytest.mark.thinned
def test_every_kind_of_difference(launch, transport, size, odd, count):
    def work(g):
        for name, (usual, unusual, *words) in differences(g, count).items():
            with naming(name):
                with raises(plait.MismatchError, f"rank {odd}", *words):
                    (unusual if g.rank == odd else usual)()
                check(g, [Case("allreduce", (count // 8,))])
        assert_usable(g)

    launch(size, transport).run(work)


@pytest.mark.parametrize(
    ("transport", "size"), [("shm", 3), ("tcp", 5), ("mixed", 4), ("fabric", 3)]
)
@pytest.mark.unthinned
def test_no_algorithm_lets_a_rank_return_from_a_mismatch(launch, transport, size):
    def work(g):
        for turn, (name, rows) in enumerate(product(COLLECTIVES, [0, 4, 50_000])):
            for algorithm, uneven in forms(name):
                case = Case(name, (rows,), algorithm=algorithm, uneven=uneven)
                odd_cases = [case._replace(dtype="int32")]
                odd_cases += [case._replace(root=1)] * (name in ROOTED)
                for odd_case in odd_cases:
                    words = ["root=0", "root=1"] * odd_case.root
                    with naming(odd_case), raises(plait.MismatchError, *words):
                        Call(g, odd_case if g.rank == turn % g.size else case).issue()
                Call(g, case._replace(seed=turn)).issue().verify()

    launch(size, transport).run(work)


@pytest.mark.parametrize("rows", [2, 300_000])
@pytest.mark.thinned
def test_a_third_rank_sees_two_that_disagree_on_alltoall_counts(launch, transport, rows):
    def work(g):
        for extra in ([0, 1, 0], [0, -rows, 0], [1, -1, 0]):
            expected = [rows + more * (g.rank == 2) for more in extra]
            with naming(extra), raises(plait.MismatchError, "alltoall"):
                g.alltoall(ones(3 * rows), send_counts=[rows] * 3, recv_counts=expected)
            assert_usable(g)

    launch(3, transport).run(work)


@pytest.mark.parametrize("count", [8, LARGE])
@pytest.mark.parametrize("refusers", [[1], [0, 2]], ids=str)
@pytest.mark.thinned
def test_a_call_that_only_some_ranks_refuse(launch, transport, refusers, count):
    def work(g):
        calls = [
            (lambda bad: g.allreduce(values(0, count) if bad else ones(count)), "read-only"),
            (lambda bad: g.allreduce(ones(count), op="mean" if bad else "sum"), "mean"),
            (lambda bad: g.broadcast(ones(count), root=77 if bad else 0), "77"),
            (lambda bad: g.allgather(ones(count), out=ones(1) if bad else None), "out"),
            (lambda bad: g.barrier(algorithm="fastest" if bad else None), "fastest"),
        ]
        bad = g.rank in refusers
        for call, reason in calls:
            with naming(reason), raises(plait.UsageError if bad else plait.MismatchError, reason):
                call(bad)
            check(g, [Case("allreduce", (count,))])

    launch(3, transport).run(work)


def test_a_refuser_does_not_wait_for_the_others_nor_they_for_it(launch, transport):
    def refuse(g):
        for _ in range(3):
            with raises(plait.UsageError):
                g.allreduce(ones(4), op="mean")

    def arrive_late(g):
        for _ in range(3):
            with raises(plait.MismatchError, "rank 1", "mean"):
                g.allreduce(ones(4))

    job = launch(3, transport)
    job.run(refuse, ranks=[1])
    job.run(arrive_late, ranks=[0, 2])
    job.run(assert_usable)


@pytest.mark.parametrize("count", [8, LARGE])
@pytest.mark.thinned
def test_a_mismatch_spares_the_requests_around_it(launch, transport, count):
    def work(g):
        time.sleep(0.05 * (g.rank == 2))
        good = Case("allreduce", (count,), async_op=True)
        before = Call(g, good).issue()
        bad = g.allreduce(ones(count + g.rank % 2), async_op=True)
        after = Call(g, good._replace(seed=1)).issue()
        after.verify()
        with raises(plait.MismatchError):
            bad.wait()
        before.verify()

    launch(3, transport).run(work)


@pytest.mark.unthinned
def test_nothing_writes_a_buffer_once_its_call_has_raised(launch, transport):
    def work(g):
        for algorithm, _ in forms("allreduce"):
            x = ones(LARGE)
            time.sleep(0.01 * (g.rank == 1))
            with raises(plait.MismatchError):
                g.allreduce(x, op="max" if g.rank == 2 else "sum", algorithm=algorithm)
            x[:] = -1
            g.barrier()
            assert (x == -1).all(), algorithm

    launch(3, transport).run(work)
