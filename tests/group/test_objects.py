"""Python objects, by pickle."""

import pickle
import threading

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import memory

import plait


def samples(rank):
    """Each rank's are of the same kinds, but not all are long on every rank."""
    large = np.arange(40_000.0).reshape(200, 200) + rank
    frozen = large.copy()
    frozen.flags.writeable = False
    overhead = len(pickle.dumps(b"x" * 300, 5)) - 300
    return [
        None,
        {"rank": rank, "loss": 0.5, "name": "é" * rank},
        *(bytes(n - overhead) for n in (504, 505, 504 + rank)),  # a slot holds 504 bytes
        "x" * 100_000 * rank,
        "y" * (2000 + rank),
        np.arange(3) + rank,
        large if rank == 1 else "short",
        [np.full(40_001, rank, "u1"), large, {"f": large.T, "gaps": large[::2, ::3]}, frozen],
    ]


def assert_equal(actual, expected):
    np.testing.assert_equal(actual, expected)
    assert type(actual) is type(expected)


def move_samples(g, number):
    ranks = range(g.size)
    everyones = zip(*map(samples, ranks), strict=True)
    for turn, objects in enumerate(map(list, everyones)):
        root, own = number(turn % g.size), objects[g.rank]
        is_root = g.rank == root
        received = g.broadcast_object(own if is_root else None, root=root)
        assert_equal(received, objects[root])
        assert received is own or not is_root
        assert_equal(g.allgather_object(own, timeout=number(20)), objects)
        assert_equal(g.gather_object(own, root=root), objects if is_root else None)
        assert_equal(g.scatter_object(objects if is_root else None, root=root), own)
        sent = [(peer, own) for peer in ranks]
        assert_equal(g.alltoall_object(sent, timeout=number(20)), [(g.rank, x) for x in objects])
        before, status = (g.rank - 1) % g.size, plait.Status()
        send = g.send_object(own, number((g.rank + 1) % g.size), tag=turn, async_op=True)
        assert_equal(g.recv_object(number(before), tag=None, status=status), objects[before])
        assert (status.source, status.tag, status.is_object) == (before, turn, True)
        send.wait()
    for copy in g.allgather_object(own)[-1], g.broadcast_object(own):
        assert copy[1].flags.aligned
        assert copy[2]["f"].flags.f_contiguous
        copy[1] += 1


class Trap:
    def __reduce__(self):
        return int, ("it was unpickled",)


def go_wrong(g):
    last = g.size - 1
    bad = threading.Lock() if g.rank == last else 1
    for call in [
        lambda: g.broadcast_object(bad, root=last),
        lambda: g.allgather_object(bad),
        lambda: g.gather_object([np.zeros(100_000), bad]),
        lambda: g.scatter_object([bad] * g.size, root=last),
        lambda: g.alltoall_object([bad] * g.size),
    ]:
        kind = plait.UsageError if g.rank == last else plait.MismatchError
        with raises(kind, "cannot be pickled", "_thread.lock"):
            call()
        assert g.allgather_object(g.rank) == list(range(g.size))
    with raises(plait.UsageError, "cannot be pickled"):
        g.send_object(threading.Lock(), 0)
    with raises(plait.UsageError, "items", f"{g.size} ranks"):
        g.alltoall_object([0] * (g.size + 1))
    with raises(ValueError, "it was unpickled"):
        g.allgather_object([Trap(), np.zeros(100_000)])

    # Objects pair with nothing else, not even with bytes that look like one.
    trap = np.frombuffer(pickle.dumps(Trap(), 5), np.uint8)
    g.send(trap, g.rank)
    with raises(plait.MismatchError, "an object", "uint8"):
        g.recv_object(g.rank)
    g.send_object(Trap(), g.rank)
    with raises(plait.MismatchError, "recv_object"):
        g.recv(None, g.rank)
    for other in [
        lambda: g.allgather(np.zeros(512, np.uint8)),
        lambda: g.gather_object(1),
        lambda: g.broadcast_object(1),
    ] * (g.size > 1):
        with raises(plait.MismatchError, "an object"):
            other() if g.rank == 0 else g.allgather_object(1)


def test_objects_of_any_size(job):
    for number in np.int64, int:  # NumPy's integers take a call off the fast path
        job.run(move_samples, number)
    job.run(go_wrong)
    job.run(assert_usable)


@pytest.mark.resources
def test_a_small_object_takes_one_round_and_a_large_array_is_not_copied(launch):
    def work(g):
        for call in g.allgather_object, g.broadcast_object, g.gather_object:
            before = g.stats()["calls"]
            call({"step": 7, "loss": 0.25})
            assert g.stats()["calls"] == before + 1
        x = np.ones(48 << 20, np.uint8) if g.rank == 0 else None
        before = memory()
        g.broadcast_object({"x": x})
        g.send_object([x], 1) if g.rank == 0 else g.recv_object(0)
        return (memory("VmHWM") - before) / (48 << 20)

    sender, receiver = launch(2).run(work)
    assert sender < 0.5
    assert 0.5 < receiver < 1.5
