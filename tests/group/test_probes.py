"""Messages of unknown length, source or tag, and the waits for several requests."""

import asyncio
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import values
from support.cases import assert_usable
from support.errors import raises
from support.process import descriptors, signal_after, until

import plait

LENGTHS = 0, 3, 16_384, 16_385, 300_000  # of float32, around the longest eager message


def neighbours(g):
    return (g.rank + 1) % g.size, (g.rank - 1) % g.size


def described(status):
    return status.source, status.tag, status.nbytes, status.count, status.dtype, status.is_object


def receive_unknown_lengths(g, number):
    after, before = map(number, neighbours(g))
    status = plait.Status()
    for n in LENGTHS:
        expected = values(before, n)
        sends = [g.send(values(g.rank, n), after, tag=n, async_op=True) for _ in range(4)]
        found = g.probe(before, tag=None)
        assert described(found) == (before, n, 4 * n, n, np.float32, False)
        x = g.recv(None, before, tag=None, status=status)
        assert described(status) == described(found)
        assert x.flags.writeable
        assert_array_equal(x, expected, strict=True)
        request = g.recv(None, None, tag=number(n), async_op=True)
        assert_array_equal(request.wait(), expected, strict=True)
        assert request.wait() is request.wait()
        assert described(request.status) == described(found)
        longer = np.full(n + 5, -7, "float32")
        assert g.recv(longer, before, tag=n, exact=False, status=status) == before
        assert status.count == n
        assert_array_equal(longer, [*expected, *[-7] * 5])
        assert g.recv(None, before, tag=n, dtype="u1", exact=False).tobytes() == expected.tobytes()
        assert [(send.wait(), send.status) for send in sends] == [(None, None)] * 4
        x = values(g.rank, n).copy()
        assert g.sendrecv(x, after, x, before) == before
        assert_array_equal(x, expected)
        assert_array_equal(
            g.sendrecv(x, before, None, after, send_tag=9, recv_tag=None), values(g.rank, n)
        )
        g.barrier()


def keep_the_order(g, number):
    after, before = map(number, neighbours(g))
    assert g.probe(tag=None, block=False) is None
    g.barrier()
    sizes = [5, 100_000, 7, 8]
    sends = [g.send(np.full(n, n), after, tag=i % 2, async_op=True) for i, n in enumerate(sizes)]
    until(lambda: g.probe(before, tag=1, block=False))
    claimed = g.probe(before, tag=None, claim=True)
    assert [len(g.recv(None, before, tag=None)) for _ in sizes[1:]] == sizes[1:]
    assert g.probe(before, tag=None, block=False) is None
    assert g.recv(None, message=claimed).tolist() == [5] * 5
    with raises(plait.UsageError, "received already"):
        g.recv(None, message=claimed)
    for send in sends:
        send.wait()

    # A probe sees only what no receive takes, and a claim takes its turn among the receives.
    seen = g.probe(before, async_op=True)
    first = g.recv(None, before, async_op=True)
    second = g.probe(before, claim=True, async_op=True)
    g.barrier()
    for n in 1, 2, 3:
        g.send(np.zeros(n), after)
    assert (len(first.wait()), second.wait().count, seen.wait().count) == (1, 2, 3)
    assert [len(g.recv(None, before)), len(g.recv(None, message=second.wait()))] == [3, 2]

    for n in 0, 4:
        send = g.send(np.zeros(n), after, synchronous=True, async_op=True)
        assert g.probe(before).count == n
        g.barrier()
        assert not send.done()
        g.barrier()
        g.recv(np.zeros(n), before)
        send.wait()


def refuse_what_does_not_fit(g):
    after, before = neighbours(g)
    g.send(np.arange(6).reshape(2, 3), after)
    g.recv(turned := np.zeros((3, 2), int), before, exact=False)
    assert turned.ravel().tolist() == list(range(6))
    record = np.array([(1, 2.5)], "i2,f8")
    for x in np.zeros(4), record, record:
        g.send(x, after)
    with raises(plait.MismatchError, "24 bytes", "32 bytes"):
        g.recv(np.zeros(3), before, exact=False)
    assert described(g.probe(before)) == (before, 0, 10, None, None, False)
    assert_array_equal(g.recv(None, before, dtype=record.dtype), record, strict=True)
    with raises(plait.MismatchError, "another dtype"):
        g.recv(None, before)
    for words, call in [
        ("tag", lambda: g.send(record, after, tag=None)),
        ("status", lambda: g.probe(status={})),
        ("claim=True", lambda: g.recv(None, message=plait.Status())),
        ("object", lambda: g.recv(None, dtype=object)),
        ("async_op", lambda: g.probe(block=False, async_op=True)),
        ("scalar", lambda: g.recv(1.0)),
        ("request", lambda: plait.wait_any([])),
    ]:
        with raises(plait.UsageError, words):
            call()


def wait_for_any_and_cancel(g):
    after, before = neighbours(g)
    requests = [g.recv(None, before, tag=tag, async_op=True) for tag in range(3)]
    with raises(plait.Timeout, ranks=[before]):
        plait.wait_any(requests, 0.01)
    assert requests[0].cancel()
    assert (requests[0].done(), requests[0].cancelled(), requests[0].status) == (True, True, None)
    with raises(plait.UsageError, "cancelled"):
        requests.pop(0).wait()
    assert plait.wait_any([*requests, g.barrier(async_op=True)]) == 2
    g.barrier()
    g.send(2.0, after, tag=2)
    assert plait.wait_any(requests) == 1
    assert not requests[1].cancel()
    assert requests[1].wait().tolist() == [2.0]
    assert requests[0].cancel()
    g.send(0.5, after)  # the cancelled receive does not take it
    assert g.recv(None, before).tolist() == [0.5]


def await_requests(g):
    after, before = neighbours(g)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(g.recv_object(before, async_op=True), 0.01)
        with raises(plait.Timeout, "timed out"):
            await g.probe(before, timeout=0.01, async_op=True)
        waiting = [g.recv_object(before, tag=tag, async_op=True) for tag in range(200)]
        all_of_them = asyncio.gather(*waiting, asyncio.ensure_future(waiting[0]))
        await asyncio.sleep(0)
        assert threading.active_count() == 1
        assert await g.allreduce(1.0, async_op=True) == g.size
        for tag in reversed(range(200)):  # the loop runs, although those receives wait
            await g.send_object(tag, after, tag=tag, async_op=True)
        assert await all_of_them == [*range(200), 0]
        x = await g.allreduce(np.ones(300_000), async_op=True)
        assert (x == g.size).all()

    asyncio.run(main())
    before_second_loop = descriptors()
    asyncio.run(main())
    assert descriptors() == before_second_loop


def test_unknown_lengths_tags_and_several_requests(job):
    for number in int, np.int64:  # NumPy's ranks and tags take a call off the fast path
        job.run(receive_unknown_lengths, number)
        job.run(keep_the_order, number)
    for work in refuse_what_does_not_fit, wait_for_any_and_cancel, await_requests, assert_usable:
        job.run(work)


def test_every_kind_of_wait_ends_when_its_peer_dies(launch):
    def interrupt(g):
        for wait in [
            lambda: g.probe(1),
            lambda: g.sendrecv(np.zeros(1), 1, None, 1),
            lambda: plait.wait_any([g.barrier(async_op=True)]),
        ]:
            signal_after(0.02, signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                wait()

    def outlive(g):
        async def receive():
            await g.recv_object(2, async_op=True)

        alive, dead = g.recv(None, 0, async_op=True), g.recv(None, 2, async_op=True)
        assert plait.wait_any([alive, dead]) == 1
        assert alive.cancel()
        for wait in [
            dead.wait,
            lambda: g.probe(2),
            lambda: until(lambda: g.probe(2, block=False)),
            lambda: g.sendrecv(np.zeros(1), 0, None, 2),
            lambda: asyncio.run(receive()),
        ]:
            with raises(plait.PeerError, ranks=[2]):
                wait()
        with raises(plait.PeerError, ranks=[2]):
            until(lambda: g.probe(tag=5, block=False))
        assert g.probe(tag=5, block=False) is None  # a death is news once

    job = launch(3)
    job.run(lambda g: interrupt(g.subgroup([0, 1])), ranks=[0])
    job.start(outlive, ranks=[1])
    job.kill(2)
    job.results([1])
