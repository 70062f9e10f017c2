"""A rank that lacks memory, threads, descriptors or file size is the one that is named."""

import os
import resource

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import descriptors, memory

import plait

pytestmark = pytest.mark.resources


def leave_address_space(megabytes):
    limit = memory("VmSize") + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def lift_limit():
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


SHORTAGES = {
    "scratch": (12, "memory", lambda g, x: g.allreduce(x, op="adasum")),
    "scratch, on the progress thread": (
        24,
        "memory",
        lambda g, x: g.allreduce(x, op="adasum", async_op=True),
    ),
    "thread": (2, "thread", lambda g, x: g.allreduce(x, async_op=True)),
}


@pytest.mark.parametrize("shortage", SHORTAGES)
@pytest.mark.thinned
def test_an_exception_in_the_engine_breaks_the_group_and_no_more(launch, transport, shortage):
    def work(g):
        megabytes, word, call = SHORTAGES[shortage]
        x, other = np.ones(24_000_000), g.split(0)
        g.allreduce(x[:4], op="adasum")
        g.allreduce(x)
        if g.rank == 0:
            leave_address_space(megabytes)
        with raises(plait.PeerError, word, ranks=[0]):
            request = call(g, x)
            while not request._wait_passively(1):
                pass
            request.wait()
        lift_limit()
        with raises(plait.PeerError, ranks=[0]):
            g.barrier()
        assert_usable(other)

    launch(2, transport, start="spawn").run(work)


@pytest.mark.parametrize("free", [0, 1])
@pytest.mark.thinned
def test_no_descriptors(launch, transport, free):
    def exhaust(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + 20,) * 2)
        taken = []
        with raises(OSError):
            while True:
                taken.append(os.dup(0))
        for descriptor in taken[:free]:
            os.close(descriptor)

    def work(g):
        with raises(plait.PeerError, "descriptors", "ulimit -n", ranks=[0]):
            g.allreduce(np.ones(1))

    job = launch(3, transport)
    job.run(lambda g: g.subgroup([g.rank]).allreduce(np.ones(1)))  # for the imports
    job.run(exhaust, ranks=[0])
    job.run(work)


def test_no_room_to_map_a_neighbours_memory(launch):
    def work(g):
        with raises(plait.PeerError, "ulimit -v", ranks=[0]):
            g.allreduce(np.ones(1), algorithm="direct")

    job = launch(2)
    job.run(lambda g: g.subgroup([g.rank]).allreduce(np.ones(1), algorithm="direct"))
    job.run(lambda _: leave_address_space(2), ranks=[0])
    job.run(work)


def test_a_limit_on_file_size_at_one_rank_makes_the_job_use_tcp(launch):
    def work(g):
        assert_usable(g)
        return g.stats()["bytes_sent"]["shm"]

    job = launch(3, join=False)
    job.run(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2), ranks=[1])
    job.start_joining()
    job.results()
    assert job.run(work) == [0, 0, 0]
