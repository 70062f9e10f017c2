"""Arrays that mean more than their bytes are carried faithfully, or refused."""

import mmap

import numpy as np
import pytest
from support.errors import raises

import plait

INNER = np.dtype([("u", "u1"), ("v", "i4")], align=True)
RECORD = np.dtype([("x", "f8"), ("own", "i8"), ("inner", INNER, 2), ("last", "u1")])


def test_fields_outside_a_view_are_neither_sent_nor_written(sliced_job):
    def work(g):
        def table(rank, rows):
            made = np.zeros(rows, RECORD)
            made["x"], made["own"], made["last"] = np.arange(rows) + rank, 100 + rank, 7 + rank
            made["inner"]["v"] = rank + 1
            return made

        def check(got, rank, kept):
            expected = table(rank, len(got))
            assert (got[["x", "inner"]] == expected[["x", "inner"]]).all()
            assert (got["own"] == 100 + kept).all() and (got["last"] == 7 + kept).all()

        own = table(g.rank, 50)
        gathered = table(g.rank, 50 * g.size)
        g.allgather(own[["x", "inner"]], out=gathered[["x", "inner"]])
        for rank in range(g.size):
            check(gathered[50 * rank :][:50], rank, g.rank)
        received = table(g.rank, 100)[::2]
        request = g.send(own[["x", "inner"]], (g.rank + 1) % g.size, async_op=True)
        source = g.recv(received[["x", "inner"]], (g.rank - 1) % g.size)
        request.wait()
        check(received, source, g.rank)
        g.broadcast(own[["x", "inner"]], root=0)
        check(own, 0, g.rank)

    sliced_job.run(work)


class Bare(np.ndarray):
    pass


class WithUnit(np.ndarray):
    def __array_finalize__(self, _):
        self.unit = "m"


class OwnArithmetic(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


def test_subclasses(tmp_path):
    with plait.init() as g:
        for masked in (np.ma.masked_values([1.0, 2.0], 2.0), np.ma.array([1.0])):
            with raises(plait.UsageError, "masked array"):
                g.allreduce(masked)
            with raises(plait.UsageError, "x[1]", "masked array"):
                g.send([np.ones(1), masked], 0)
            with raises(plait.UsageError, "out", "masked array"):
                g.allreduce(masked.data.copy(), out=masked)
        for kind in (WithUnit, OwnArithmetic):
            with raises(plait.UsageError, kind.__name__, "np.asarray(x)"):
                g.allgather(np.ones(2).view(kind))
        mapped = np.memmap(tmp_path / "array", float, "w+", shape=2)
        mapped[:] = 1
        for plain in (np.ones(2).view(Bare), mapped, np.ones((1, 2)).view(np.matrix)):
            assert g.allgather(plain).sum() == 2
        assert g.allgather(np.rec.array([(1, 2.0)], names="a,b"))["b"] == 2


class Foreign:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class BeforeVersions:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.mark.parametrize("wrap", [Foreign, BeforeVersions])
def test_dlpack_arrays_can_be_written(wrap):
    with plait.init() as g:
        out = np.zeros((3, 4))
        g.allreduce(wrap(np.arange(6.0).reshape(2, 3).T), out=wrap(out[:, ::2]))
        assert out.tolist() == [[0, 0, 3, 0], [1, 0, 4, 0], [2, 0, 5, 0]]


def test_read_only_arrays_get_advice_that_fits():
    frozen = np.frombuffer(bytes(8))
    with plait.init() as g:
        with raises(plait.UsageError, "x is read-only", "out="):
            g.allreduce(Foreign(frozen))
        with raises(plait.UsageError, "out is read-only", "a writable array"):
            g.allreduce(np.ones(1), out=frozen)
        assert g.allgather(Foreign(frozen)).tolist() == [0]


def test_tensors_whose_memory_is_not_what_it_seems(launch):
    import torch  # once, for forked ranks

    def work(g):
        assert g.allgather(Foreign(torch.ones(2, dtype=torch.bfloat16))).dtype.name == "bfloat16"
        with raises(plait.MismatchError, "shape=(2, 3)", "shape=(3, 2)"):
            g.allreduce(torch.ones(6))  # from here on the engine has the route
            g.allreduce(torch.ones((3, 2) if g.rank else (2, 3)))
        for size in (0, 2400):
            whole = torch.ones(1000)
            views = whole[500:], whole[500::2]
            whole.untyped_storage().resize_(size)
            for view in views:
                with raises(plait.UsageError, "freed or resized"):
                    g.allreduce(view)
        pages = mmap.mmap(-1, 4096, access=mmap.ACCESS_READ)
        with pytest.warns(UserWarning):
            frozen = torch.frombuffer(pages, dtype=torch.float32)[:6]
        for x in (frozen, frozen[::2], Foreign(frozen)):
            with raises(plait.UsageError, "read-only"):
                g.allreduce(x)
        assert g.allgather(frozen).tolist() == [0] * 12

        for x in (torch.ones(10**6), torch.ones(10**6)[::2]):
            if g.rank == 1:
                g.recv(np.ones(1), 0)
            first, second = g.allreduce(x, async_op=True), g.allreduce(x, async_op=True)
            if g.rank == 0:
                with raises(RuntimeError, "not resizable"):
                    x.untyped_storage().resize_(0)
                g.send(np.ones(1), 1)
            first.wait()
            assert not x.untyped_storage().resizable()
            assert (second.wait() == 4).all()
            x.untyped_storage().resize_(0)

    launch(2, start="fork").run(work)


def test_a_ranks_floating_point_mode_changes_no_bit(launch):
    import torch  # once, for forked ranks

    def work(g):
        tiny = np.arange(1, 4000, dtype=np.uint32).view(np.float32)
        calls = [{"op": op} for op in ("sum", "avg", "max", "adasum")]
        results = []
        for flushes in (False, g.rank == 0):
            torch.set_flush_denormal(flushes)
            results.append(
                [g.allreduce(tiny[:n].copy(), **c).tobytes() for c in calls for n in (1, None)]
            )
            assert (tiny[:1] * np.float32(1)).view(np.uint32)[0] == (0 if flushes else 1)
        return results[0] == results[1]

    assert launch(2, start="fork").run(work) == [True, True]
