"""A bad argument raises UsageError, sends no data, and leaves the group usable."""

import numpy as np
import pytest
from support.cases import assert_usable, naming
from support.errors import raises

import plait


def ones(shape=6, dtype="float32"):
    return np.ones(shape, dtype)


def read_only(shape=6):
    x = ones(shape)
    x.flags.writeable = False
    return x


def overflowing(g):
    return [6 if rank == g.rank else 2**62 for rank in range(g.size)]


OBJECTS = np.array([None, "text"] * 3)

BAD_CALLS = {
    "read-only allreduce": lambda g: g.allreduce(read_only()),
    "read-only scan": lambda g: g.scan(read_only()),
    "read-only async": lambda g: g.allreduce(read_only(), async_op=True),
    "read-only in a list": lambda g: g.allreduce([ones(), read_only()]),
    "read-only bytes": lambda g: g.allreduce(b"abc"),
    "read-only out": lambda g: g.allreduce(ones(), out=read_only()),
    "read-only recv": lambda g: g.recv(read_only(), 0),
    "short out": lambda g: g.allreduce(ones(), out=ones(5)),
    "long out": lambda g: g.allgather(ones(), out=ones(6 * g.size + 1)),
    "out of another dtype": lambda g: g.allreduce(ones(), out=ones(dtype="int32")),
    "out that is no array": lambda g: g.allreduce(ones(), out=3),
    "unknown operator": lambda g: g.allreduce(ones(), op="mean"),
    "operator that is no name": lambda g: g.allreduce(ones(), op=3),
    "bitwise operator on floats": lambda g: g.allreduce(ones(), op="bxor"),
    "bitwise operator on complex": lambda g: g.scan(ones(dtype="complex64"), op="band"),
    "average of integers": lambda g: g.allreduce(ones(dtype="int32"), op="avg"),
    "sum of text": lambda g: g.allreduce(ones(dtype="S4")),
    "objects reduced": lambda g: g.allreduce(OBJECTS.copy()),
    "objects broadcast": lambda g: g.broadcast(OBJECTS.copy()),
    "objects gathered": lambda g: g.allgather(OBJECTS),
    "objects sent": lambda g: g.send(OBJECTS, 0),
    "objects in a field": lambda g: g.allgather(np.zeros(2, [("id", "i4"), ("item", "O")])),
    "strings of any length": lambda g: g.allgather(np.array(["a"], np.dtypes.StringDType())),
    "None for an array": lambda g: g.allreduce(None),
    "a string for an array": lambda g: g.allreduce("1.5"),
    "a list of numbers": lambda g: g.allreduce([1.5, 2.5]),
    "root too high": lambda g: g.broadcast(ones(), root=g.size),
    "negative root": lambda g: g.reduce(ones(), root=-1),
    "huge root": lambda g: g.gather(ones(), root=2**64),
    "fractional root": lambda g: g.gather(ones(), root=0.5),
    "scatter of nothing": lambda g: g.scatter(None),
    "too many counts": lambda g: g.allgather(ones(), counts=[6] * (g.size + 1)),
    "counts against the input": lambda g: g.allgather(ones(), counts=[5] * g.size),
    "counts against the total": lambda g: g.reduce_scatter(ones(), counts=[7] * g.size),
    "negative count": lambda g: g.reduce_scatter(ones(), counts=[-1, *[7] * (g.size - 1)]),
    "counts that overflow": lambda g: g.allgather(
        ones(), counts=[6 if rank == g.rank and g.size > 1 else 2**62 for rank in range(g.size)]
    ),
    "counts of empty rows that overflow": lambda g: g.allgather(
        ones((6, 0)),
        counts=[6 if rank == g.rank and g.size > 1 else 2**62 for rank in range(g.size)],
    ),
    "timeout beyond any float": lambda g: g.barrier(timeout=10**400),
    "fractional counts": lambda g: g.allgather(ones(), counts=[6.5] * g.size),
    "send counts against the input": lambda g: g.alltoall(
        ones(), send_counts=[7] * g.size, recv_counts=[7] * g.size
    ),
    "unknown algorithm": lambda g: g.allreduce(ones(), algorithm="fastest"),
    "algorithm that is no name": lambda g: g.allreduce(ones(), algorithm=3),
    "another collective's algorithm": lambda g: g.alltoall(ones(), algorithm="dissemination"),
    "negative timeout": lambda g: g.barrier(timeout=-1),
    "timeout of NaN": lambda g: g.allreduce(ones(), timeout=float("nan")),
    "timeout that is no number": lambda g: g.allreduce(ones(), timeout="soon"),
    "destination out of range": lambda g: g.send(ones(), g.size),
    "source out of range": lambda g: g.recv(ones(), g.size),
    "negative destination": lambda g: g.send(ones(), -1),
    "tag that is no number": lambda g: g.send(ones(), 0, tag="first"),
    "subgroup out of range": lambda g: g.subgroup([g.rank, g.size]),
    "subgroup with a rank twice": lambda g: g.subgroup([g.rank, g.rank]),
    "subgroup without its caller": lambda g: g.subgroup(set(range(g.size)) - {g.rank}),
}
BAD_FOR_SEVERAL_RANKS = {
    "counts that overflow off the root": lambda g: g.gather(
        ones(), root=(g.rank + 1) % g.size, counts=overflowing(g)
    ),
    "scattered counts that overflow": lambda g: g.scatter(
        None, root=(g.rank + 1) % g.size, out=ones(), counts=overflowing(g)
    ),
    "receive counts that overflow": lambda g: g.alltoall(
        ones(6 * g.size), send_counts=[6] * g.size, recv_counts=overflowing(g)
    ),
    "read-only off the root": lambda g: g.broadcast(read_only(), root=(g.rank + 1) % g.size),
    "scalar cut into parts": lambda g: g.reduce_scatter(ones(())),
    "indivisible reduce_scatter": lambda g: g.reduce_scatter(ones(g.size + 1)),
    "indivisible rows": lambda g: g.alltoall(ones((g.size + 1, g.size))),
}


@pytest.mark.parametrize(("transport", "size"), [("shm", 1), ("shm", 2), ("tcp", 3)])
def test_each_bad_call_is_refused_before_data_is_sent(launch, transport, size):
    def work(g):
        sent, accepted = g.stats()["bytes_sent"], {}
        for name, call in (BAD_CALLS | (BAD_FOR_SEVERAL_RANKS if g.size > 1 else {})).items():
            try:
                accepted[name] = call(g)
            except plait.UsageError:
                pass
            except Exception as error:
                accepted[name] = error
        assert not accepted, "\n".join(f"{name}: {got!r}" for name, got in accepted.items())
        assert g.stats()["bytes_sent"] == sent
        assert_usable(g)

    launch(size, transport, timeout=10).run(work)


def test_a_refusal_says_what_was_wrong(launch):
    def work(g):
        for name, words in {
            "read-only allreduce": ["read-only"],
            "unknown operator": ["mean", "sum"],
            "bitwise operator on floats": ["bxor", "float32"],
            "root too high": ["root", "2"],
            "short out": ["out", "5", "6"],
            "objects broadcast": ["object"],
            "unknown algorithm": ["fastest", "ring"],
        }.items():
            with naming(name), raises(plait.UsageError, *words):
                BAD_CALLS[name](g)

    launch(2).run(work)


def test_options_are_keyword_only(launch):
    def work(g):
        for call, option in [(g.allreduce, "max"), (g.broadcast, 0)]:
            with raises((TypeError, plait.UsageError)):
                call(ones(), option)

    launch(1).run(work)


def test_a_misspelt_option_is_not_ignored(launch):
    def work(g):
        with raises((TypeError, plait.UsageError), "operator"):
            g.allreduce(ones(), operator="max")
        with raises((TypeError, plait.UsageError), "root"):
            g.allreduce(ones(), root=0)

    launch(1).run(work)
