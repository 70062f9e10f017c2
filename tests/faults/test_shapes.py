"""Arrays of one size and different shapes do not pair, unless one of them is flat."""

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises

import plait
from plait import algorithms

CALLS = {
    "allreduce": lambda g, x, **options: g.allreduce(x, **options),
    "reduce": lambda g, x, **options: g.reduce(x, root=1, **options),
    "scan": lambda g, x, **options: g.scan(x, **options),
    "broadcast": lambda g, x, **options: g.broadcast(x, root=1, **options),
    "allgather": lambda g, x, **options: g.allgather(x, **options),
    "gather": lambda g, x, **options: g.gather(x, root=1, **options),
    "reduce_scatter": lambda g, x, **options: g.reduce_scatter(x, **options),
    "scatter": lambda g, x, **options: g.scatter(x, root=1, **options),
    "alltoall": lambda g, x, **options: g.alltoall(x, **options),
}


@pytest.mark.parametrize("columns", [8, 40_000])
@pytest.mark.thinned
def test_every_call_compares_shapes_on_both_paths(launch, transport, columns):
    def work(g):
        own = np.ones((columns, 4) if g.rank == 3 else (4, columns))
        for call in CALLS.values():
            call(g, np.ones(own.size))  # from here on the engine has the route
            for x in (own.copy(), np.asfortranarray(own), [own.copy()]):
                with raises(plait.MismatchError, f"shape=(4, {columns})", f"shape=({columns}, 4)"):
                    call(g, x)
            with raises(plait.MismatchError, "shape"):
                call(g, own.copy(), async_op=True).wait()
        assert_usable(g)

    launch(4, transport).run(work)


def test_shapes_meet_through_flat_ranks_in_every_algorithm(launch):
    def work(g):
        shape = {0: (5, 10), 2: (10, 5)}.get(g.rank, 50)
        for name in ("allreduce", "broadcast", "reduce", "scan", "allgather", "alltoall"):
            for algorithm in algorithms.names(name):
                with raises(plait.MismatchError, "shape=(5, 10)", "shape=(10, 5)"):
                    CALLS[name](g, np.ones(shape), algorithm=algorithm)

    launch(5).run(work)


def test_what_still_matches(launch, transport):
    def work(g):
        shapes = [(4, 6), (4, 1, 6, 1), (24,), (24, 1)]
        for _ in range(2):
            for call in CALLS.values():
                call(g, np.ones(shapes[g.rank]))
            out = np.empty((6, 4) if g.rank else (2, 12))
            assert (g.allreduce(np.ones((4, 6)), out=out) == 4).all()
        rows = [1, 0, 3, 2]
        assert g.allgather(np.ones((rows[g.rank], 2, 3)), counts=rows).shape == (6, 2, 3)
        x = np.ones((2, 3))
        assert g.allgather(x, counts=[2] * 4 if g.rank else None).shape == (8, 3)

    launch(4, transport).run(work)


def test_uneven_calls_compare_rows_and_lists_compare_each_array(launch):
    def work(g):
        row = (3, 2) if g.rank else (2, 3)
        with raises(plait.MismatchError, "shape=(2, 2, 3)"):
            g.allgather(np.ones((1 + g.rank, *row)), counts=[1, 2])
        counts = {"send_counts": [1, 1], "recv_counts": [1, 1]}
        for _ in range(2):
            with raises(plait.MismatchError, "shape=(any, 2, 3)"):
                g.alltoall(np.ones((2, *row)), **counts)
            g.alltoall(np.ones((2, 6)), **counts)
        with raises(plait.MismatchError, "shape=(2, 3, 2)"):
            g.alltoall([np.ones(row), np.ones(row)])
        with raises(plait.MismatchError, "shapes=[(5,), (3, 2)]"):
            g.allreduce([np.ones(5), np.ones(row)])

    launch(2).run(work)


@pytest.mark.parametrize("columns", [3, 100_000])
@pytest.mark.thinned
def test_a_receive_compares_shapes(launch, transport, columns):
    def work(g):
        for _ in range(2):
            if g.rank == 0:
                for _ in range(3):
                    g.send(np.ones((2, columns)), 1)
                continue
            with raises(plait.MismatchError, "another shape", f"shape=({columns}, 2)"):
                g.recv(np.empty((columns, 2)), 0)
            assert g.recv(np.empty(2 * columns), 0) == g.recv(np.empty((2, 1, columns)), 0) == 0

    launch(2, transport).run(work)


def test_a_list_of_one_array_a_rank_is_not_cut_anew(launch):
    def work(g):
        def parts():
            return [np.full(1, 0), np.full(3, 1)]

        for call in (g.alltoall, g.scatter, g.reduce_scatter):
            with raises(plait.UsageError, "one array a rank", "[1, 3]"):
                call(parts())
        with raises(plait.UsageError, "one array a rank"):
            g.allgather(np.ones(2, int), out=parts())
        with raises(plait.UsageError, "one array a rank"):
            g.alltoall(np.ones(4, int), out=parts())
        return g.scatter(parts(), counts=[1, 3]).tolist()

    assert launch(2).run(work) == [[0], [1, 1, 1]]
