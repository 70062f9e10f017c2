"""A float16 result that fits float16 is finite, however the partial results would overflow."""

import numpy as np
import pytest
from support.cases import by_turns

from plait import algorithms
from plait.sharding import Layout, reshard

TERMS = {
    "avg": ([20000, 20000, 20000, 20000], [20000, 20000, 20000, 20000]),
    "sum": ([60000, 60000, -60000, -59904], [60000, np.inf, 60000, 96]),
    "prod": ([1024, 1024, 2**-10, 2**-9], [1024, np.inf, 1024, 2]),
}


@pytest.mark.parametrize(("transport", "slice_bytes"), [("mixed", 0), ("shm", 64)])
def test_every_collective_and_algorithm(launch, transport, slice_bytes):
    def work(g):
        for turn, (op, (terms, prefixes)) in enumerate(TERMS.items()):
            for name in ("allreduce", "reduce", "scan", "reduce_scatter"):
                expected = prefixes[g.rank if name == "scan" else -1]
                names = [None, *algorithms.names(name), *algorithms.names(name, by_host=True)]
                for algorithm in names:
                    sizes = [(4, 1), (4, 1), (1004, 3)]
                    if algorithm in by_turns(names, turn, among=len(TERMS)):
                        sizes.append((3000 if slice_bytes else 10**6, 1))
                    for count, step in sizes:
                        x = np.full(count * step, terms[g.rank], np.float16)[::step]
                        result = getattr(g, name)(x, op=op, algorithm=algorithm)
                        assert result is None or (result == expected).all(), (op, name, algorithm)

    launch(4, transport, slice_bytes=slice_bytes).run(work)


def test_widened_calls_keep_each_element_in_its_place(launch):
    def work(g):
        x = (np.arange(5000) % 251 + g.rank).astype(np.float16)
        total = (3 * (np.arange(5000) % 251) + 3).astype(np.float16)
        out = np.zeros(10_000, np.float16)
        g.allreduce(x, out=out[::2], algorithm="ring", async_op=True).wait()
        assert (out[::2] == total).all() and not out[1::2].any()
        counts = [3000, 0, 2000]
        part = g.reduce_scatter(x, counts=counts, algorithm="ring")
        assert (part == np.split(total, np.cumsum(counts))[g.rank]).all()
        g.allreduce([x[:7], x[7:]], algorithm="ring")
        assert (x == total).all()

    launch(3, slice_bytes=256).run(work)


def test_adasum_and_resharding(launch):
    def work(g):
        vectors = [[5e4, 5e4], [5e4, -5e4], [-5e4, -5e4], [-5e4, 4e4]]
        narrow = np.array(vectors[g.rank], np.float16)
        wide = g.allreduce(narrow.astype(np.float32), op="adasum")
        assert np.isfinite(g.allreduce(narrow, op="adasum")).all()
        assert (narrow == wide.astype(np.float16)).all()
        mesh = (2, 2)
        partial, whole = Layout(mesh, "P:avg,P:sum"), Layout(mesh, "R,R")
        return reshard(g, np.full(6, 20000, np.float16), (6,), partial, whole).tolist()

    assert launch(4).run(work) == [[40000] * 6] * 4
