"""Repeated calls run without Python, and meet ranks whose arguments need it."""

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
            if g.rank != turn % 4:  # only lists take the fast path
                sent, received = sent.tolist(), received.tolist()
            got = g.alltoall(x, send_counts=sent, recv_counts=received, async_op=detach)
            assert_array_equal(got.wait() if detach else got, expected, strict=True)
        received = [1, 1, 2 if g.rank == 0 else 1]
        with raises(plait.MismatchError, "recv_counts=[1, 1, 2]"):
            g.alltoall(np.ones(3), send_counts=[1, 1, 1], recv_counts=received)

    launch(3, transport).run(work)
