"""Repeated calls run without Python, and meet ranks whose arguments need it."""

import functools
import importlib
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.errors import raises

import plait


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls[1:]


def test_new_buffers_of_new_sizes_run_no_python(launch):
    def work(g):
        def calls(count):
            x, counts = np.empty(2 * count), [count, count]
            read_from_a_file = b"sum".decode()  # so it is not interned
            return lambda: (
                g.allreduce(x, op="max"),
                g.broadcast(x, root=1),
                g.allgather(x),
                g.reduce_scatter(x, op="max"),
                g.alltoall(x),
                g.alltoall(x, send_counts=counts, recv_counts=counts),
                g.barrier(),
                g.allreduce(np.zeros(count), op=read_from_a_file),
                g.allreduce(x, op="min", algorithm="ring"),
            )

        assert python_calls(calls(1))
        return python_calls(calls(77))

    assert launch(2).run(work) == [[], []]


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.thinned
def test_uneven_alltoall_with_ranks_on_either_path(launch, transport, detach):
    def rows(sender, receiver, count):
        return np.arange(3 * count).reshape(count, 3) * 100 + 10 * sender + receiver

    def work(g):
        random = np.random.default_rng(1)
        for turn in range(30):
            table = random.integers(0, 4, (3, 3)) * 10 ** (turn % 5)
            sent, received = table[g.rank], table[:, g.rank]
            x = np.concatenate([rows(g.rank, peer, n) for peer, n in enumerate(sent)])
            expected = np.concatenate([rows(peer, g.rank, n) for peer, n in enumerate(received)])
            if g.rank == turn % 4:  # only Python reads an iterator
                sent, received = iter(sent), iter(received)
            got = g.alltoall(x, send_counts=sent, recv_counts=received, async_op=detach)
            assert_array_equal(got.wait() if detach else got, expected, strict=True)
        received = [1, 1, 2 if g.rank == 0 else 1]
        with raises(plait.MismatchError, "recv_counts=[1, 1, 2]"):
            g.alltoall(np.ones(3), send_counts=[1, 1, 1], recv_counts=received)

    launch(3, transport).run(work)


def rooted_and_uneven_calls(g, wrap, counts, row):
    """The name, the array and the keywords of each call, on three ranks."""

    def rows(count):
        return wrap(
            np.arange(count * np.prod(row, dtype=int)).reshape(count, *row) + 100.0 * g.rank
        )

    own, total = counts[g.rank], sum(counts)
    yield "allgather", rows(own), {"counts": counts}
    yield "allgather", rows(own), {"counts": tuple(counts), "out": rows(total)}
    yield "allgather", rows(2), {"stack": True, "counts": None}
    yield "allgather", rows(2), {"stack": True, "counts": [2, 2, 2]}
    yield "allgather", wrap(np.array(1.0 + g.rank)), {}
    yield "reduce_scatter", rows(total), {"counts": np.array(counts), "op": "max"}
    yield "reduce_scatter", rows(total), {"counts": counts, "algorithm": "ring"}
    for root in (0, 2):
        is_root = g.rank == root
        yield "reduce", rows(2), {"root": root}
        yield "reduce", rows(2), {"root": root, "op": "avg", "out": rows(2)}
        yield "gather", rows(2), {"root": root}
        yield "gather", rows(2), {"root": root, "stack": True}
        yield "gather", rows(own), {"root": root, "counts": counts}
        yield "scatter", rows(6), {"root": root}
        yield "scatter", rows(6) if is_root else None, {"root": root, "out": rows(2)}
        x = rows(total) if is_root else None
        yield "scatter", x, {"root": root, "counts": counts, "out": rows(own)}


def wrapper(kind):
    return importlib.import_module("torch").from_numpy if kind == "tensor" else np.asarray


def start_for(kind):
    """Ranks that are forked from this process need not import torch."""
    if kind == "array":
        return "forkserver"
    for module in ("torch", "support.warm"):
        importlib.import_module(module)
    return "fork"


def method_of(g, name, *, in_python):
    return getattr(plait.Group, name).__wrapped__.__get__(g) if in_python else getattr(g, name)


def run_without_python(call, detach):
    results = []
    assert python_calls(lambda: results.append(call(async_op=detach))) == [], call
    return results[0].wait() if detach else results[0]


@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_rooted_and_uneven_calls_run_no_python(launch, kind):
    def work(g):
        wrap = wrapper(kind)
        for name, x, options in rooted_and_uneven_calls(g, wrap, [1, 0, 2], (2,)):
            getattr(g, name)(x, **options)
        for detach in (False, True):
            for name, x, options in rooted_and_uneven_calls(g, wrap, [0, 3, 1], (3,)):
                run_without_python(functools.partial(getattr(g, name), x, **options), detach)
            for options in ({}, {"source": None}, {"source": (g.rank - 1) % 3}):
                x = wrap(np.zeros(2))
                g.send(wrap(np.full(2, 1.0 + g.rank)), destination=(g.rank + 1) % 3)
                source = run_without_python(functools.partial(g.recv, x, **options), detach)
                assert (source, x.tolist()) == ((g.rank - 1) % 3, [1.0 + source] * 2)

    launch(3, start=start_for(kind)).run(work)


@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.thinned
def test_rooted_and_uneven_calls_with_ranks_on_either_path(launch, transport, kind):
    def outcomes(g, counts, row, python_ranks):
        for name, x, options in rooted_and_uneven_calls(g, wrapper(kind), counts, row):
            got = method_of(g, name, in_python=g.rank in python_ranks)(x, **options)
            identity = type(got), got is x, got is options.get("out")
            yield (*identity, g.stats()["algorithm"]), np.asarray(got), np.asarray(x)

    def work(g):
        for counts, row in [
            ([1, 0, 2], ()),
            ([3, 1, 2], (2, 3)),
            ([1, 2, 0], (0,)),
            ([9000, 1, 70], (2,)),
        ]:
            expected = list(outcomes(g, counts, row, (0, 1, 2)))
            for python_ranks in ((), (0,), (1, 2)):
                got = outcomes(g, counts, row, python_ranks)
                for (facts, *arrays), (right_facts, *right_arrays) in zip(
                    got, expected, strict=True
                ):
                    assert facts == right_facts
                    for array, right in zip(arrays, right_arrays, strict=True):
                        assert_array_equal(array, right, strict=True)

    launch(3, transport, start=start_for(kind)).run(work)


def test_mistakes_read_the_same_on_either_path(launch):
    def mistakes(rank):
        shape = (3, 2) if rank else (2, 3)
        yield "reduce", np.ones(shape), {}
        yield "gather", np.ones(shape), {}
        yield "gather", np.ones((1 + rank, *shape)), {"counts": [1, 2]}
        yield "allgather", np.ones(1 + 2 * rank), {"counts": [1, 2 + rank]}
        yield "allgather", np.ones(1 + rank), {"counts": [1, 2], "stack": True}
        yield "allgather", np.ones(5), {"counts": [1, 2]}
        yield "reduce_scatter", np.ones(3), {"counts": [1 + rank, 2 - rank]}
        yield "reduce_scatter", np.ones(3), {"counts": np.array([4, -1])}
        yield "scatter", None if rank else np.ones(4), {"out": np.ones(2 + rank)}
        yield "scatter", None if rank else np.ones(3), {"out": np.ones(3), "counts": [1, 2]}

    def messages(g, in_python):
        for name, x, options in mistakes(g.rank):
            with raises(plait.Error) as caught:
                method_of(g, name, in_python=in_python)(x, **options)
            yield caught.type, re.sub(r"number \d+", "", str(caught.value))

    def work(g):
        expected = list(messages(g, True))
        assert list(messages(g, False)) == expected
        assert list(messages(g, g.rank == 0)) == expected

    launch(2).run(work)
