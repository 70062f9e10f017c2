"""Send and receive."""

import time
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import LAYOUTS, Guarded, total, values
from support.cases import assert_same, assert_usable, naming
from support.errors import raises
from support.process import until

import plait

EAGER = 64 * 1024


def pass_round_the_ring(g, shapes):
    after, before = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    for seed, (shape, layout) in enumerate(product(shapes, LAYOUTS)):
        x = Guarded(values(g.rank, shape, "uint16", seed=seed), LAYOUTS[seed % 5])
        y = Guarded(np.zeros(shape, "uint16"), layout)
        x.array.flags.writeable = False
        with naming((shape, layout)):
            sending = g.send(x.array, after, tag=seed, async_op=True)
            assert g.recv(y.array, before, tag=seed) == before
            assert sending.wait() is None
            assert_same(y.array, values(before, shape, "uint16", seed=seed))
            assert y.surroundings_are_intact()


@pytest.mark.unthinned
def test_messages_of_any_size_and_strides(every_job):
    shapes = [(), (0,), (3, 5), (EAGER // 2,), (EAGER // 2 + 1,), (701, 1003)]
    every_job.run(pass_round_the_ring, shapes)


def test_messages_with_shrunken_slices(sliced_job):
    sliced_job.run(pass_round_the_ring, [(1,), (37, 5)])


def test_a_small_send_returns_without_its_receiver(job):
    def work(g):
        peers = range(g.size)  # among them the sender itself
        for peer in peers:
            x = values(g.rank, EAGER, "uint8", seed=peer).copy()
            assert g.send(x, peer) is None
            x[:] = 0  # the buffer is the caller's again
        g.barrier()
        for peer in peers:
            assert g.recv(x, peer) == peer
            assert_same(x, values(peer, EAGER, "uint8", seed=g.rank))

    job.run(work)


def test_unreceived_messages_do_not_hold_up_collectives(launch, transport):
    def work(g):
        sizes = [EAGER] * 100 + [3_000_001]
        if g.rank == 0:
            messages = [values(0, size, "uint8", seed=seed) for seed, size in enumerate(sizes)]
            requests = [g.send(x, 1, async_op=True) for x in messages]
        assert_usable(g)
        for seed, size in enumerate(sizes):
            if g.rank == 0:
                requests[seed].wait()
            else:
                g.recv(x := np.empty(size, "uint8"), 0)
                assert_same(x, values(0, size, "uint8", seed=seed))

    launch(2, transport).run(work)


@pytest.mark.parametrize("late", ["sender", "receiver"])
def test_messages_keep_their_order_within_a_tag_and_pass_other_tags(launch, transport, late):
    sizes = [3, 300_001, 3, 3, 300_001, 20_000, 0, 3]

    def work(g):
        time.sleep(0.05 * (late == ["sender", "receiver"][g.rank]))
        if g.rank == 0:
            requests = [
                g.send(values(tag, size, seed=seed), 1, tag=tag, async_op=True)
                for seed, size in enumerate(sizes)
                for tag in (0, 7, 2**31 - 1)
            ]
            for request in requests:
                request.wait()
            return
        for tag in (2**31 - 1, 0, 7):
            buffers = [np.empty(size, "float32") for size in sizes]
            requests = [g.recv(x, 0, tag=tag, async_op=True) for x in buffers]
            for seed, x in reversed(list(enumerate(buffers))):
                assert requests[seed].wait() == 0
                assert_same(x, values(tag, x.size, seed=seed))

    launch(2, transport).run(work)


def test_a_source_of_none_takes_any(job):
    def work(g):
        for count in (2, 100_001):
            sends = [
                g.send(values(g.rank, count, seed=seed), 0, tag=count, async_op=True)
                for seed in range(3)
            ]
            if g.rank == 0:
                taken = [0] * g.size
                for _ in range(3 * g.size):
                    source = g.recv(x := np.empty(count, "float32"), None, tag=count)
                    assert_same(x, values(source, count, seed=taken[source]))
                    taken[source] += 1
                assert taken == [3] * g.size
            for send in sends:
                send.wait()

    job.run(work)


def test_a_receive_can_be_polled_and_outlasts_a_wait(launch, transport):
    def work(g):
        x = np.zeros(1, "float32")
        if g.rank == 0:
            request = g.recv(x, 1, async_op=True)
            with raises(plait.Timeout):
                request.wait(0.05)
            assert not request.done()
        assert_array_equal(g.allreduce(values(g.rank, 4).copy()), total(range(2), 4))
        if g.rank == 0:
            until(request.done)
            assert_same(x, values(1, 1))
        else:
            g.send(values(1, 1), 0)

    launch(2, transport).run(work)


def test_a_receive_that_times_out_is_withdrawn(launch, transport):
    def work(g):
        abandoned, x = np.zeros(3, "float32"), np.zeros(3, "float32")
        with raises(plait.Timeout, ranks=[1 - g.rank]):
            g.recv(abandoned, 1 - g.rank, timeout=0.05)
        assert_usable(g)
        g.send(values(g.rank, 3), 1 - g.rank)
        g.recv(x, 1 - g.rank)
        assert_same(x, values(1 - g.rank, 3))
        assert not abandoned.any()

    launch(2, transport).run(work)


def test_a_receive_that_does_not_fit_raises_and_consumes_its_message(launch, transport):
    def work(g):
        for count in (8, 500_000):
            misfits = [(count - 1, "float32"), (count + 1, "float32"), (count, "int32"), (0, "f4")]
            for length, dtype in misfits:
                if g.rank == 0:
                    g.send(values(0, count), 1, async_op=True)
                    g.send(values(0, 3, seed=length), 1)
                    continue
                misfit = Guarded(np.zeros(length, dtype), "contiguous")
                with naming((count, length, dtype)), raises(plait.MismatchError, "rank 0"):
                    g.recv(misfit.array, 0)
                assert misfit.surroundings_are_intact()
                g.recv(x := np.empty(3, "float32"), 0)
                assert_same(x, values(0, 3, seed=length))
        assert_usable(g)

    launch(2, transport).run(work)
