"""`allreduce` with Adasum's operators."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.adasum import assert_close, tree
from support.cases import assert_usable
from support.commands import run_python
from support.errors import raises

import plait
from plait.formats import save_topology
from plait.topology import Topology

DTYPES = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
DIGITS = str(Path(__file__).parents[2] / "examples" / "adasum_digits.py")


def tensors(rank, dtype, long=1500):
    """They lean towards each other, so that no weight is near 1."""
    own, common = np.random.default_rng(rank), np.random.default_rng(99)
    made = [
        own.normal(size=shape) + common.normal(size=shape) for shape in (3, 0, (7, 9), 1, long, 40)
    ]
    made[-1] *= rank % 2
    tiny = made[2] * (1e-3 if dtype == "float16" else 1e-30)
    return [each.astype(dtype) for each in (*made, tiny, np.zeros(5))]


def check(g, dtype, op="adasum", hosts=None, long=1500, **options):
    own = tensors(g.rank, dtype, long)
    result = g.allreduce(own, op=op, **options)
    assert (result.wait() if options.get("async_op") else result) is own
    every = [tensors(rank, dtype, long) for rank in range(g.size)]
    for actual, inputs in zip(own, zip(*every, strict=True), strict=True):
        assert_close(actual, tree(inputs, op, hosts), dtype)
    bits = g.allgather(np.concatenate([each.ravel() for each in own]).view("u1"), stack=True)
    assert (bits == bits[0]).all()


def test_the_tree_on_1_to_9_ranks(launch):
    def work(g):
        for size in range(g.rank + 1, g.size + 1):
            with g.subgroup(range(size)) as group:
                for dtype in DTYPES:
                    check(group, dtype)
                for count in (0, 1, 3):
                    inputs = [np.arange(count) + rank + 1.0 for rank in range(size)]
                    assert_close(
                        group.allreduce(inputs[g.rank].copy(), op="adasum"), tree(inputs), "f8"
                    )

    launch(9).run(work)


def test_slices_strides_and_requests(sliced_job):
    def work(g):
        check(g, "float32", async_op=True)
        check(g, "float16")
        inputs = [np.random.default_rng(rank).random((30, 11)) for rank in range(g.size)]
        x, out = np.asfortranarray(inputs[g.rank]), np.zeros((30, 22))
        x.flags.writeable = False
        g.allreduce(x, op="adasum", out=out[:, ::2])
        assert_close(out[:, ::2], tree(inputs), "f8")
        assert not out[:, 1::2].any() and g.allreduce([], op="adasum") == []

    sliced_job.run(work)


def test_a_few_mebibytes(launch, transport):
    launch(3, transport).run(lambda g: check(g, "float32", long=1_300_001))


def test_known_values(launch):
    def work(g):
        def combined(ranks, *vectors):
            x = np.array(vectors[ranks.index(g.rank)], float)
            return g.subgroup(ranks).allreduce(x, op="adasum").tolist()

        four = (1, 0), (1, 1), (0, 2), (-1, 1)
        for ranks, vectors, expected in [
            ([0, 1, 2, 3], four, [0.54411765, 2.38970588]),
            ([0, 2, 1, 3], [four[0], four[2], four[1], four[3]], [0.6, 2.2]),
            ([0, 1, 2], four, [0.80882353, 2.11029412]),
            ([0, 1, 2], [[1], [2], [6]], [3.75]),
            ([1, 3], [(1, 0), (1, 1)], [1.25, 0.75]),
            ([0, 2], [(2, 0), (4, 0)], [3, 0]),
            ([1, 3], [(1, 0), (-3, 0)], [-1, 0]),
            ([0, 2], [(1, 0, 1, 1), (0, 1, 1, 1)], [2 / 3, 2 / 3, 4 / 3, 4 / 3]),
        ]:
            if g.rank in ranks:
                assert combined(ranks, *vectors) == pytest.approx(expected, abs=1e-8)
        if g.rank < 2:
            two = [np.eye(2)[g.rank], np.ones(2)]
            assert (
                np.concatenate(g.subgroup([0, 1]).allreduce(two, op="adasum")).tolist() == [1] * 4
            )

    launch(4).run(work)


@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 0, 2, 1, 0]])
def test_two_levels(launch, tmp_path, hosts):
    def work(g):
        for op in ("ring_adasum", "sum_adasum", "avg_adasum", "adasum"):
            check(g, "float32", op, hosts)
            check(g, ml_dtypes.bfloat16, op, hosts)

    save_topology(Topology(hosts), path := tmp_path / "hosts.json")
    launch(len(hosts), topology=str(path), slice_bytes=256).run(work)


def test_bad_values_and_bad_calls(launch):
    def work(g):
        for bad in (np.nan, np.inf):
            own = [np.ones(50, "f4"), np.ones(50, "f4"), np.ones(50, "f4")]
            own[1][7] = bad if g.rank == 2 else 1
            g.allreduce(own, op="adasum")
            assert (own[0] == 1).all() and (own[2] == 1).all() and not np.isfinite(own[1]).any()
        for dtype in ("int32", "complex64", "bool"):
            with raises(plait.UsageError, dtype):
                g.allreduce(np.ones(3, dtype), op="adasum")
        with raises(plait.UsageError, "allreduce only"):
            g.reduce_scatter(np.ones(3), op="adasum")
        with raises(plait.UsageError, "ring"):
            g.allreduce(np.ones(3), op="adasum", algorithm="ring")
        with raises(plait.MismatchError, "op=adasum", "op=sum"):
            g.allreduce(np.ones(3), op="adasum" if g.rank else "sum")
        with raises(plait.MismatchError):
            g.allreduce(np.split(np.ones(9), [2 + g.rank // 2]), op="adasum")
        check(g, "float32")
        assert_usable(g)

    launch(3).run(work)


def assert_adasum_learns_best(printed, picture):
    accuracy = {line.split(":")[0]: float(line.split()[1]) for line in printed.splitlines()}
    assert accuracy["adasum"] > 92 > accuracy["avg"] and picture.stat().st_size, printed


@pytest.mark.resources
def test_the_digits_example_on_forked_ranks(launch, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "d.png"
    monkeypatch.setattr("sys.argv", ["", "--seeds", "1", "--plot", str(picture)])
    monkeypatch.setattr(
        plait, "spawn", lambda work, n, *args: launch(n).run(work, *args, patience=100)
    )
    runpy.run_path(DIGITS)["main"]()
    assert_adasum_learns_best(capsys.readouterr().out, picture)


@pytest.mark.exhaustive
@pytest.mark.resources
@pytest.mark.processes
def test_the_digits_example(tmp_path):
    picture = tmp_path / "d.png"
    finished = run_python(DIGITS, "--seeds", "1", "--plot", picture, patience=100)
    assert finished.returncode == 0, finished.stderr
    assert_adasum_learns_best(finished.stdout, picture)
