"""NaN, rounding, and the same bits everywhere."""

import hashlib
import os
import time
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import FLOATS, HALVES, total, values
from support.cases import assert_same, forms, naming

import plait


def test_min_and_max_propagate_nan_from_any_rank(job):
    def work(g):
        for dtype, op, (algorithm, _) in product(FLOATS, ["min", "max"], forms("allreduce")):
            inputs = np.stack([values(rank, 203, dtype) for rank in range(g.size)])
            for rank in range(g.size):  # each rank has its turn, and some places have no NaN
                inputs[rank, rank :: g.size + 2] = np.nan if rank % 2 else -np.nan
            inputs[0, 100], inputs[-1, 101] = np.inf, -np.inf
            with naming((dtype, op, algorithm)):
                result = g.allreduce(inputs[g.rank].copy(), op=op, algorithm=algorithm)
                expected = getattr(np, op)(inputs.astype("float64"), axis=0)
                assert_array_equal(result.astype("float64"), expected)

    job.run(work)


def test_a_bool_sum_leaves_only_zeros_and_ones(job):
    def work(g):
        x = np.arange(131) % 3 > 0
        assert_array_equal(g.allreduce(x.copy()).view("uint8"), x.astype("uint8"))

    job.run(work)


def digests(g):
    found = []
    for dtype, count in product(["float32", "float16"], [7, 1000, 20_003, 600_003]):
        random = np.random.default_rng(g.rank)
        x = (random.standard_normal(count) * 10.0 ** random.integers(-3, 3, count)).astype(dtype)
        zeros = np.where(x > 0, 0.0, -0.0).astype(dtype)  # equal, so the order shows in the sign
        time.sleep(os.urandom(1)[0] / 50_000)  # vary the order of arrival
        results = [g.allreduce(x), g.allreduce(zeros, op="max")]
        found.append([hashlib.sha256(result).hexdigest()[:8] for result in results])
    return found


@pytest.mark.parametrize(("transport", "size"), [("shm", 2), ("shm", 5), ("tcp", 3), ("mixed", 4)])
def test_all_ranks_and_runs_get_the_same_bits(launch, transport, size):
    runs = launch(size, transport).run(digests) + launch(size, transport).run(digests)
    assert runs == [runs[0]] * len(runs)


@pytest.mark.parametrize("transport", ["shm", "staged", "tcp"])
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.thinned
def test_half_precision_rounds_once_on_one_host(launch, transport, size):
    def work(g):
        for dtype, op, rows in product(HALVES, ["sum", "avg"], [1, 67, 5003, 200_003]):
            # Adding 1 to `big` changes nothing in half precision, but adding several at once does.
            big = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
            holders = np.arange(rows * g.size) % g.size
            x = np.where(holders == g.rank, big, 1).astype(dtype)

            def rounded(sums, ranks, dtype=dtype, op=op):
                return (np.float32(sums) / np.float32(ranks if op == "avg" else 1)).astype(dtype)

            expected = np.full(x.size, rounded(big + g.size - 1, g.size))
            prefixes = np.where(holders <= g.rank, big + g.rank, g.rank + 1)
            with naming((dtype, op, rows)):
                assert_same(g.allreduce(x.copy(), op=op), expected)
                assert_same(g.reduce_scatter(x, op=op), expected[:rows])
                if (result := g.reduce(x.copy(), op=op, root=1)) is not None:
                    assert_same(result, expected)
                assert_same(g.scan(x.copy(), op=op), rounded(prefixes, g.rank + 1))

    launch(size, transport).run(work)


@pytest.mark.parametrize("count", [3, 500_001])
@pytest.mark.thinned
def test_an_average_of_halves_does_not_overflow(launch, transport, count):
    def work(g):
        assert_array_equal(g.allreduce(np.full(count, 40000, "float16"), op="avg"), 40000)

    launch(4, transport).run(work)


def test_swapped_bytes_are_reduced_rightly_or_refused(launch):
    def work(g):
        x = values(g.rank, 9).astype(np.dtype("float32").newbyteorder())
        try:
            g.allreduce(x)
        except plait.UsageError:
            assert_array_equal(x, values(g.rank, 9))
        else:
            assert_array_equal(x, total(range(g.size), 9))

    launch(2).run(work)
