"""The memory behind shared arrays: allocating, freeing, forking, and doing without."""

import ctypes
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import process
from support.arrays import total, values

import plait

MIB = 2**20
GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}[os.uname().machine]


def heap_bytes():
    """What the heaps of this process and its neighbours take of the machine's memory."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    heaps = {link.stat().st_ino: link for link in links if "plait-arrays" in str(link.readlink())}
    return sum(512 * link.stat().st_blocks for link in heaps.values())


def test_they_behave_as_numpys_own():
    x = plait.zeros((300, 70), "float32", order="F")
    assert (type(x), x.shape, x.dtype, x.base) == (np.ndarray, (300, 70), "float32", None)
    assert x.flags.f_contiguous and x.flags.owndata and not x.any()
    assert plait.empty(()).dtype == "float64" and plait.empty((0, 5)).size == 0
    assert plait.empty(5000, "bfloat16").itemsize == 2
    grown = plait.array(np.arange(5000))
    grown.resize(9000, refcheck=False)
    assert grown.tolist() == [*range(5000), *[0] * 4000]
    assert plait.array([[1, 2], [3, 4]], "int8").tolist() == [[1, 2], [3, 4]]


def test_memory_that_is_used_again_is_zero():
    kept = plait.empty(5000)
    for _ in range(3):
        x = plait.zeros(100_000)
        assert not x.any()
        x[:] = kept[:] = 1


def test_threads_get_memory_of_their_own():
    def churn(mark):
        for count in range(1000, 200_000, 3001):
            x = plait.empty(count)
            x[:] = mark
            time.sleep(0)
            assert (x == mark).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: plait.empty(-1), "shape -1"),
        (lambda: plait.zeros((2, 1.5)), "shape"),
        (lambda: plait.empty(3, "float33"), "float33"),
        (lambda: plait.empty(3, object), "Python objects"),
        (lambda: plait.array([[1, 2], [3]]), "inhomogeneous"),
        (lambda: plait.array(np.ma.masked_array([1.0], [True])), "mask"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(plait.UsageError, match=cause):
        make()


def test_more_than_the_machine_has_is_refused():
    with pytest.raises(MemoryError):
        plait.empty(2**46, "uint8")


@pytest.mark.resources
def test_freeing_gives_the_memory_back_in_every_process(launch):
    def work(g):
        g.allreduce(plait.zeros(MIB))
        g.barrier()
        before = process.memory()
        x = plait.zeros(8 * MIB)
        g.allreduce(x)
        assert heap_bytes() >= g.size * x.nbytes
        g.barrier()
        del x
        g.barrier()
        assert heap_bytes() == 0 and process.memory() - before < 8 * MIB

    launch(3).run(work)


@pytest.mark.resources
def test_descriptors_and_mappings_stay_bounded(launch):
    def work(g):
        g.allreduce(plait.zeros(MIB))
        before = len(process.descriptors()), process.shared_mappings()
        kept = [plait.zeros(1024) for _ in range(3000)]
        for turn in range(100):
            g.broadcast(plait.empty(20_000 * (turn + 1)), root=turn % 2)
            g.broadcast(kept[turn * 30], root=turn % 2)
        assert len(process.descriptors()) == before[0]
        assert process.shared_mappings() <= before[1] + 4

    launch(2).run(work)


@pytest.mark.resources
def test_address_space_grows_linearly_with_a_hosts_ranks(launch):
    def mapped_bytes(g):
        g.alltoall(np.zeros(g.size))
        lines = Path("/proc/self/maps").read_text().splitlines()
        ranges = [line.split()[0].split("-") for line in lines if "/memfd:" in line]
        return sum(int(end, 16) - int(begin, 16) for begin, end in ranges)

    few, many = (launch(size).run(mapped_bytes)[0] for size in (4, 12))
    assert many < 3.3 * few


def test_memory_comes_from_its_owners_node(launch):
    def policies(g):
        x = g.allreduce(plait.zeros(MIB))
        lines = Path("/proc/self/numa_maps").read_text().splitlines()
        del x
        return {line.split()[1].split(":")[0] for line in lines if "memfd:" in line}

    if ctypes.CDLL(None).syscall(GET_MEMPOLICY, None, None, 0, None, 0) != 0:
        pytest.skip("this kernel or container has no memory policies")
    assert launch(2).run(policies) == [{"prefer"}] * 2


def test_a_forked_child_has_a_copy(launch):
    def work(g):
        x, dropped = plait.array(values(g.rank, MIB)), plait.array(values(7, MIB))
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            whole = np.array_equal(x, values(g.rank, MIB)) and np.array_equal(
                dropped, values(7, MIB)
            )
            x[:] = -1
            del x
            plait.zeros(MIB)[:] = -2
            os._exit(0 if whole else 1)
        del dropped
        g.allreduce(x)
        os.write(writing, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(x, total(range(g.size), MIB))

    launch(2).run(work)


def test_without_shared_memory_they_are_ordinary(launch):
    def work(g):
        g.barrier()
        if g.rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        x = g.allreduce(plait.array(values(g.rank, MIB)))
        assert np.array_equal(x, total(range(g.size), MIB))
        return g.stats()["bytes_shared"] > 0

    assert launch(2).run(work) == [False, True]


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["stop", "kill"])
@pytest.mark.parametrize("after", [0.011, 0.017, 0.023])
def test_no_peer_writes_to_an_array_after_its_call_has_raised(launch, fault, after):
    """The root of a broadcast spends its time writing into the receiver's array."""

    def until_it_fails(g):
        x = plait.zeros(2 * MIB)
        x[:] = 1
        g.barrier()
        if g.rank == 0:
            process.signal_after(after, fault)
        with pytest.raises(plait.Error):
            while True:
                g.broadcast(x, timeout=0.3)
        if g.rank == 1:
            x[:] = 7
        process.kept = x

    def is_untouched(g):
        time.sleep(0.05)
        return bool((process.kept == 7).all())

    job = launch(2)
    job.start(until_it_fails)
    job.results([1])
    if fault == signal.SIGSTOP:
        job.signal(0, signal.SIGCONT)
        job.results([0])
    assert job.run(is_untouched, ranks=[1]) == [True]


def test_a_reader_that_resumes_late_gets_an_error_and_not_later_data(launch):
    def give_up(g):
        x = plait.zeros(20_000)
        with pytest.raises(plait.Timeout):
            g.broadcast(x, timeout=0.1)
        x[:] = 7
        process.kept = x

    def read(g):
        with pytest.raises(plait.Error):
            g.broadcast(plait.zeros(20_000))

    job = launch(2)
    job.run(lambda g: g.barrier())
    job.run(give_up, ranks=[0])
    job.run(read, ranks=[1])
