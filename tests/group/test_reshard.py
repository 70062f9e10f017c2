"""`reshard` on real processes."""

import numpy as np
from support import corpus
from support.cases import assert_usable, by_turns, naming
from support.errors import raises
from support.layouts import parts, random_cases

import plait
from plait.sharding import Layout, plan, reshard


def check(g, shape, src, dst, method=None, strided=False):
    whole = plan(shape, "float64", src, dst)
    with naming(f"{whole}, {method}"):
        x, expected = parts(shape, src, dst, g.rank)
        out = None
        if strided and shape and x is not None:
            x = np.asfortranarray(x)
        if strided and shape and expected is not None:
            out = np.zeros((*expected.shape, 2))[..., 0]
        before = sum(g.stats()["bytes_received"].values())
        result = reshard(g, x, shape, src, dst, out=out, dtype="float64", method=method)
        if expected is None:
            assert result is None
        else:
            assert result.shape == expected.shape and np.allclose(
                result, expected, rtol=1e-14, atol=0
            )
        if method == "direct":
            received = sum(g.stats()["bytes_received"].values()) - before
            assert received == 8 * (whole.received[g.rank] if g.rank < whole.size else 0)


def test_random_layouts(sliced_job):
    def work(g):
        for number, case in enumerate(random_cases(40, g.size)):
            check(g, *case, "direct", strided=number % 2)
            check(g, *case, "relayed", strided=number % 3)
            check(g, *case, "spread")

    sliced_job.run(work)


def test_the_corpus(launch):
    def work(g, cases):
        for turn, case in enumerate(cases):
            src, dst = (Layout(case["mesh"], case[side]) for side in ("src", "dst"))
            for method in by_turns(["direct", "relayed", "spread"], turn, among=3):
                check(g, tuple(case["shape"]), src, dst, method)

    cases = corpus.reshard_cases()
    launch(8).run(work, cases)


def test_long_rows_over_many_slices(launch, transport):
    def work(g):
        for source, target in [
            ("S0,S1", "S1,S0"),
            ("S1,S1", "R,R"),
            ("P,P", "S1,R"),
            ("P,S1", "S0,S0"),
        ]:
            check(g, (701, 1203), Layout((2, 2), source), Layout((2, 2), target))

    launch(4, transport).run(work)


def test_the_output_may_be_the_input(launch):
    def work(g):
        x = np.arange(8.0).reshape(2, 4) + 8 * g.rank
        reshard(g, x, (4, 4), Layout(2, "S0"), Layout(2, "S0", [1, 0]), out=x)
        assert x[0, 0] == 8 - 8 * g.rank

    launch(2).run(work)


def test_mistakes_move_nothing(launch):
    def work(g):
        rows, columns, whole = Layout(3, "S0"), Layout(3, "S1"), Layout(3, "R")
        x = np.ones((2, 3 + g.rank // 2))
        with raises(
            *((plait.UsageError, "(2, 4)", "(2, 3)") if g.rank == 2 else (plait.MismatchError,))
        ):
            reshard(g, x, (2, 9), columns, whole)
        with raises(plait.MismatchError, "'S1'", "'R'"):
            reshard(g, np.ones((2, 6)), (6, 6), rows, columns if g.rank else whole)
        with raises(plait.MismatchError):  # neither plan has a message
            reshard(g, np.ones((6, 6)), (6, 6), whole, columns if g.rank else rows)
        with raises(plait.UsageError, "avg", "int64"):
            reshard(g, np.ones(2, "int64"), (2,), Layout(3, "P:avg"), whole)
        with raises(plait.UsageError, "(6, 2)"):
            reshard(g, np.ones((2, 6)), (6, 6), rows, columns, out=np.ones((2, 6)))
        with raises(plait.UsageError, "rank 3"):
            reshard(g, np.ones(2), (2,), whole, Layout(4, "R"))
        assert_usable(g)

    launch(3).run(work)
