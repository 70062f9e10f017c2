"""Calls on shared arrays: right, unstaged, and with the bits that ordinary arrays give."""

from itertools import product

import numpy as np
import pytest
from support.arrays import SHARED_LAYOUTS, total, values
from support.cases import COLLECTIVES, ROOTED, Case, block_for, check, forms

import plait
from plait.sharding import Layout, reshard

MIB = 2**20
SHARED = ("shared contiguous",)
MIXED = ("shared contiguous", "contiguous", "shared misaligned")


def every_form(size, total_bytes, layouts):
    return [
        Case(
            name,
            block_for(total_bytes, name, size),
            algorithm=algorithm,
            uneven=uneven,
            layouts=layouts,
            out=bool(turn % 2),
            root=turn,
            op="avg" if turn % 3 == 0 else "sum",
        )
        for name in COLLECTIVES
        for turn, (algorithm, uneven) in enumerate(forms(name))
    ]


def staged_share(g, call):
    """Of the bytes that all ranks send within their hosts."""
    before = g.stats()
    call()
    after = g.stats()
    sent = after["bytes_sent"]["shm"] - before["bytes_sent"]["shm"]
    sent, shared = g.allreduce(np.array([sent, after["bytes_shared"] - before["bytes_shared"]]))
    return 1 - shared / sent


@pytest.mark.parametrize("layouts", [SHARED, MIXED], ids=["shared", "mixed"])
@pytest.mark.parametrize("shape", [("shm", 2), ("staged", 3), ("shm", 5), ("mixed", 4)], ids=str)
@pytest.mark.thinned
def test_every_algorithm(launch, shape, layouts):
    transport, size = shape
    launch(size, transport).run(check, every_form(size, 3 * MIB // 2, layouts))


def test_every_algorithm_in_short_slices(launch):
    """A slice that is overwritten too early shows best when many are under way."""
    launch(3, slice_bytes=4096).run(check, every_form(3, 100_000, SHARED))


def test_views_of_any_layout(launch):
    layouts = [(*SHARED_LAYOUTS[first:], *SHARED_LAYOUTS[:first]) for first in range(6)]
    cases = [
        Case(name, (150, 331), layouts=each, out=True, async_op=name in ROOTED)
        for name, each in product(COLLECTIVES, layouts)
    ]
    launch(3).run(check, cases)


@pytest.mark.parametrize("shape", [("shm", 2), ("staged", 3), ("mixed", 4)], ids=str)
def test_nothing_long_is_staged(launch, shape):
    def work(g):
        count = 2 * MIB
        x, y = plait.zeros(g.size * count, "float32"), plait.zeros(g.size * count, "float32")
        rows = plait.zeros((256, 2 * 8192), "float32")[:, :8192]
        by_rows, by_columns = Layout(g.size, "S0"), Layout(g.size, "S1")
        side = 512 * g.size
        part, turned = plait.zeros((512, side)), plait.zeros((side, 512))
        calls = {
            "allreduce": lambda: g.allreduce(x),
            "rows with gaps": lambda: g.allreduce(rows),
            "reduce_scatter": lambda: g.reduce_scatter(x, out=y[:count]),
            "broadcast": lambda: g.broadcast(x),
            "allgather": lambda: g.allgather(x[:count], out=y),
            "gather": lambda: g.gather(x[:count], out=y),
            "scatter": lambda: g.scatter(x, out=y[:count]),
            "alltoall": lambda: g.alltoall(x, out=y),
            "adasum": lambda: g.allreduce(x, op="adasum"),
            "message": lambda: g.rank < 2 and (g.recv(x, 0) if g.rank else g.send(x, 1)),
            "reshard": lambda: reshard(g, part, (side, side), by_rows, by_columns, out=turned),
        }
        shares = {name: staged_share(g, call) for name, call in calls.items()}
        assert staged_share(g, lambda: g.allreduce(np.zeros(count))) == 1
        return {name: share for name, share in shares.items() if share > 0.02}

    transport, size = shape
    assert launch(size, transport).run(work)[0] == {}


@pytest.mark.parametrize("op", ["sum", "avg", "adasum"])
def test_the_bits_do_not_depend_on_who_shares(launch, op):
    def work(g):
        for count, dtype in product((9_001, 700_001), ("float32", "float16", "bfloat16")):
            data = plait.array(np.random.default_rng(g.rank).normal(size=count), dtype)
            results = [
                g.allreduce((plait.array if g.rank in sharers else np.array)(data), op=op).tobytes()
                for sharers in ([], [1], [0, 2], [0, 1, 2])
            ]
            assert len(set(results)) == 1, (count, dtype)

    launch(3).run(work)


def test_messages(launch):
    def work(g):
        for count, sharers in product((3_000, 1_000_001), ([0], [1], [0, 1])):
            make = plait.array if g.rank in sharers else np.array
            sent, received = make(values(g.rank, count)), make(np.zeros((count, 2), "float32"))
            for into in (received[:, 1], received.ravel()[:count]):
                request = g.send(sent, 1 - g.rank, async_op=True)
                g.recv(into, 1 - g.rank)
                request.wait()
                assert np.array_equal(into, values(1 - g.rank, count))

    launch(2).run(work)


def test_an_array_may_be_rewritten_or_freed_once_its_call_returns(launch):
    def work(g):
        for seed in range(60):
            x = plait.array(values(g.rank, 200_000, seed=seed))
            result = g.allreduce(x, out=np.empty_like(x)) if seed % 2 else g.broadcast(x).copy()
            x[:] = -1
            del x
            senders = range(g.size) if seed % 2 else [0]
            assert np.array_equal(result, total(senders, 200_000, seed=seed))

    launch(3).run(work)


def test_large_results_are_shared_only_if_the_input_is(launch):
    def work(g):
        def staged_when_sent_on(result):
            return staged_share(g, lambda: g.broadcast(result)) > 0.01

        assert not staged_when_sent_on(g.allgather(plait.zeros(MIB)))
        assert not staged_when_sent_on(g.allgather(plait.zeros((MIB, 2))[:, 0]))
        assert staged_when_sent_on(g.allgather(np.zeros(MIB)))

    launch(2).run(work)
