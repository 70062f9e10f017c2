"""PLAIT_THREADS."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
from support.errors import raises

import plait
from plait.sharding import Layout, reshard


def helpers():
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return names.count("plait-helper\n")


def digests(g):
    drawn = np.random.default_rng(g.rank).standard_normal((3000, 1001))

    def noise(dtype, rows=600):
        return drawn[:rows].astype(dtype)

    results = []
    for dtype in ("float16", "float32", "float64"):
        results += [g.allreduce(noise(dtype), op=op) for op in ("sum", "max", "avg", "adasum")]
        results.append(g.allreduce(noise(dtype), op="avg", algorithm="ring"))
        results.append(g.allreduce(noise(dtype)[:, ::3]))
        results.append(g.reduce_scatter(noise(dtype)[:, :700]))
    x = noise("float64", 3000)  # long enough to be read in the peer's memory
    results += [g.alltoall(x), g.allgather(x), g.broadcast(x.copy(), root=1)]
    shape = len(x) * g.size, 1001
    results.append(reshard(g, x, shape, Layout((g.size,), "S0"), Layout((g.size,), "S1")))
    for view in (x, x[:, ::2]):
        g.send(view, 1) if g.rank == 0 else g.recv(view, 0) if g.rank == 1 else None
    return [hashlib.sha256(each.tobytes()).hexdigest()[:8] for each in (*results, x)], helpers()


@pytest.mark.parametrize(
    ("transport", "size"),
    [("shm", 2), pytest.param("staged", 3, marks=pytest.mark.exhaustive), ("tcp", 2)],
)
def test_threads_change_no_bit(launch, transport, size):
    alone, shared = (launch(size, transport, threads=n).run(digests) for n in (1, 3))
    assert [bits for bits, _ in shared] == [bits for bits, _ in alone]
    cores = len(os.sched_getaffinity(0))
    assert (alone[0][1], shared[0][1]) == (0, min(3, cores) - 1)


def test_helpers_end_with_the_job(launch):
    def work(g):
        g.close()
        return helpers()

    assert launch(2, threads=2).run(work) == [0, 0]


@pytest.mark.parametrize("value", [0, -1, 257, "two", 1.5, True])
def test_a_bad_number_of_threads(value):
    with raises(plait.UsageError, "threads", "from 1 to 256"):
        plait.init(threads=value)
