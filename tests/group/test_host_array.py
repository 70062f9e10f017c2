"""`Group.shared` gives the ranks of a host one array."""

import ctypes
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.cases import assert_usable
from support.errors import raises
from support.process import descriptors, die

import plait
from plait.runtime import host_array


def traces():
    """The mappings and descriptors of such arrays, and the sockets that hand them over."""
    lines = Path("/proc/self/maps").read_text().splitlines() + descriptors()
    own = {target[8:-1] for target in descriptors() if target.startswith("socket:")}
    sockets = Path("/proc/net/unix").read_text().splitlines()
    lines += [line for line in sockets if line.split()[6] in own]
    return [line for line in lines if "plait-host-array" in line or "plait-array-" in line]


@pytest.mark.parametrize("medium", ["shm", "tcp", "mixed"])
def test_the_ranks_of_a_host_get_one_zeroed_array(launch, medium):
    def work(g):
        table = g.shared((4, 3), "int32")
        assert type(table) is np.ndarray
        assert_array_equal(table, np.zeros((4, 3), "int32"), strict=True)
        assert all("memfd" in line and "-" in line.split()[0] for line in traces())
        g.barrier()
        table[g.rank] = g.rank + 1
        g.barrier()
        if g.rank == 0:
            del table
        g.barrier()
        seen = None
        if g.rank:
            view = table[:, 0]
            del table
            seen = view.tolist()
            del view
        assert traces() == []
        return seen

    whole, low, high = [1, 2, 3, 4], [1, 2, 0, 0], [0, 0, 3, 4]
    expected = [low, high, high] if medium == "mixed" else [whole] * 3
    assert launch(4, medium).run(work)[1:] == expected


def test_shapes_and_dtypes_are_those_of_numpy(launch):
    def work(g):
        for shape in (5, np.int64(2), (), (0, 3), [2, 1]):
            for dtype in (float, "S", ("f4", (2,)), [("a", "i2"), ("b", "f8")], "bfloat16"):
                got = g.shared(shape, dtype)
                assert_array_equal(got, np.zeros(shape, dtype), strict=True)
        for shape, dtype in [(-1, "f4"), (1.5, "f4"), (None, "f4"), (1 << 70, "f4"), (1, "float8")]:
            with raises(plait.UsageError, "shape"):
                g.shared(shape, dtype)
        with raises(plait.UsageError, "Python objects"):
            g.shared(3, object)
        return g.subgroup([g.rank]).shared(2).tolist()

    assert launch(2).run(work) == [[0, 0]] * 2


def test_a_disagreement_leaves_the_group_usable(launch):
    def work(g):
        with raises(plait.MismatchError, "shape=(2, 3)", "shape=(3, 2)", "rank 2"):
            g.shared((3, 2) if g.rank == 2 else (2, 3))
        with raises(plait.MismatchError, "int32", "float32"):
            g.shared(0, "int32" if g.rank else "float32")
        with raises(plait.MismatchError if g.rank else plait.UsageError, "-1"):
            g.shared(4 if g.rank else -1)
        assert traces() == []
        assert_usable(g)

    launch(3).run(work)


@pytest.mark.parametrize(
    ("limit", "rank"),
    [(None, 0), ("RLIMIT_FSIZE", 2), ("RLIMIT_AS", 3), ("RLIMIT_NOFILE", 1), ("RLIMIT_NOFILE", 2)],
)
def test_all_ranks_raise_one_error_if_a_host_lacks_the_memory(launch, limit, rank):
    def work(g):
        g.shared(1)  # makes the connections
        if limited := limit and g.rank == rank:
            before = resource.getrlimit(getattr(resource, limit))
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            lowest_free = os.dup(0)
            os.close(lowest_free)
            most = {"RLIMIT_AS": pages * resource.getpagesize() + (16 << 20)}.get(
                limit, lowest_free
            )
            resource.setrlimit(getattr(resource, limit), (most, before[1]))
        with raises(plait.Error, f"rank {rank}", "shared memory") as caught:
            g.shared(32 << 20 if limit else 1 << 55, "uint8")
        if limited:
            resource.setrlimit(getattr(resource, limit), before)
        assert traces() == []
        assert g.shared(3).tolist() == [0, 0, 0]
        return str(caught.value)

    assert len(set(launch(4, "mixed").run(work))) == 1


def test_another_user_is_given_nothing(launch):
    def work(g):
        own = os.geteuid()
        os.geteuid = lambda: own + 1
        with raises(plait.Error, "rank 1 belongs to another user"):
            g.shared(3)
        assert_usable(g)

    launch(2).run(work)


@pytest.mark.parametrize(("step", "victim"), [("_allocate", 0), ("_listen", 1), ("_collect", 2)])
def test_a_death_in_the_middle_hangs_nobody(launch, step, victim):
    def work(g):
        if g.rank == victim:
            setattr(host_array._Handover, step, lambda *_: die())
        with raises(plait.PeerError, ranks=[victim]):
            g.shared(1000)
        assert traces() == []

    job = launch(3)
    job.start(work)
    job.results(job.without(victim))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("from_c", [False, True])
def test_the_writes_of_a_forked_child_stay_its_own(launch, from_c):
    def in_child(action):
        pid = ctypes.PyDLL(None).fork() if from_c else os.fork()
        if pid == 0:
            try:
                os._exit(0 if action() else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1] == 0

    def work(g):
        table = g.shared(5000)
        table[g.rank :: 2] = 7
        g.barrier()

        def overwrite(old, new):
            saw_old = (table == old).all()
            table[:] = new
            grandchild_did = new == 2 or in_child(lambda: overwrite(new, 2))
            return saw_old and grandchild_did and (table == new).all()

        assert in_child(lambda: overwrite(7, 1))
        g.barrier()
        assert (table == 7).all()
        g.barrier()
        table[g.rank] = g.rank
        g.barrier()
        return table[:3].tolist()

    assert launch(2).run(work) == [[0, 1, 7]] * 2
