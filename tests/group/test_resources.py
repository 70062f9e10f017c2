"""Memory, threads, descriptors and CPU."""

import sys
import time

import numpy as np
import pytest
from support import process
from support.cases import COLLECTIVES, Case, assert_usable, check

import plait

MIB = 2**20


@pytest.mark.resources
@pytest.mark.parametrize(
    "transport",
    ["shm", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("tcp", "fabric"))],
)
def test_counts_beyond_32_bits(launch, transport):
    def work(g):
        x = np.full(2**31 + 8, g.rank + 1, "uint8")
        marks = [0, 2**31 - 1, 2**31, x.size - 1]
        x[marks] = [10, 20, 30, 40]
        g.allreduce(x)
        assert x[marks].tolist() == [20, 40, 60, 80]
        x[marks] = 3
        assert x.min() == x.max() == 3
        if g.rank == 0:
            x[marks] = [50, 60, 70, 80]
            g.send(x, 1)
        else:
            g.recv(x, 0)
            assert x[marks].tolist() == [50, 60, 70, 80]

    launch(2, transport).run(work, patience=100)


@pytest.mark.resources
@pytest.mark.parametrize("transport", ["shm", "staged", "tcp"])
def test_a_large_allreduce_needs_little_memory_beyond_its_array(launch, transport):
    def work(g):
        x = np.ones(64 * MIB, "float32")
        before = process.memory()
        g.allreduce(x)
        g.allreduce(x[::2])
        assert process.memory("VmHWM") - before <= 32 * MIB
        assert x[::2].min() == x.max() == 4

    launch(2, transport).run(work)


def start_progress_thread(g):
    """It starts when a call is first left pending, which on a busy machine can be at any time."""
    for first in range(2):
        if g.rank != first:
            g.recv(np.ones(1), first)
        request = g.barrier(async_op=True)
        if g.rank == first:
            g.send(np.ones(1), 1 - first)
        request.wait()


def assert_no_growth(action, times, memory_allowed, g=None):
    """The ranks of `g` spare the later rounds once each has had one without growth."""

    def held():
        return process.threads(), len(process.descriptors()), process.shared_mappings()

    action(times // 10)  # what is made on first use is no leak
    before, growths = held(), []
    for _ in range(3):  # a leak shows in every round, and a table that is resized in only one
        memory = process.memory("RssAnon")
        action(times)
        growths.append(process.memory("RssAnon") - memory)
        if g and g.allreduce(np.array([min(growths)]), op="max")[0] < memory_allowed:
            break
    assert min(growths) < memory_allowed
    # A slow moment may make each rank open its control connection.
    assert held() in [(before[0], before[1] + extra, before[2]) for extra in range(3)]


@pytest.mark.resources
def test_many_calls_leak_nothing(launch, transport):
    def work(g):
        memory = np.zeros(4096, "float32")

        def calls(times):
            for turn in range(times):
                x = memory[: 2 + turn % 2000]  # new sizes and counts must leave nothing behind
                g.allreduce(x)
                g.allreduce([x[:1], x[1:]], async_op=True).wait()
                g.allgather(x[: 1 + g.rank * (x.size - 1)], counts=[1, x.size])
                g.send(x, 1 - g.rank, tag=turn)
                g.recv(x, 1 - g.rank, tag=turn)

        start_progress_thread(g)
        assert_no_growth(calls, 3000, MIB // 16, g)

    launch(2, transport).run(work, patience=110)


@pytest.mark.resources
def test_mismatches_and_refusals_leak_nothing(launch, transport):
    def work(g):
        def mistakes(times):
            for _ in range(times):
                with pytest.raises(plait.MismatchError):
                    g.allreduce(np.zeros(8000 + g.rank))
                with pytest.raises(plait.Error):
                    g.allreduce(np.zeros(8000), op="mean" if g.rank else "sum")
            g.barrier()

        start_progress_thread(g)
        assert_no_growth(mistakes, 100, MIB, g)

    launch(2, transport).run(work)


@pytest.mark.resources
def test_a_thousand_groups_leak_nothing(launch, transport):
    def work(g):
        def groups(times):
            for turn in range(times):
                with g.split(0) if turn % 2 else g.subgroup([1, 0]) as sub:
                    assert sub.allreduce(np.ones(3)).tolist() == [2, 2, 2]

        start_progress_thread(g)
        assert_no_growth(groups, 1000, MIB // 2, g)

    launch(2, transport).run(work)


@pytest.mark.resources
def test_repeated_init_and_close_leak_nothing(launch, transport):
    def work(_, settings):
        def lives(times):
            for _ in range(times):
                with plait.init(**settings) as g:
                    assert g.allreduce(np.ones(100_000), async_op=True).wait().min() == 2

        assert_no_growth(lives, 30, MIB // 2)
        assert process.shared_mappings() == 0

    job = launch(2, transport, join=False)
    job.run(work, job.settings)


def test_a_finished_call_keeps_no_reference_to_its_arrays(launch):
    def work(g):
        x, out = np.ones(4), np.ones(8)
        before = sys.getrefcount(x), sys.getrefcount(out)
        g.allreduce(x)
        g.allreduce([x, out])
        g.allgather(x, out=out, async_op=True).wait()
        with pytest.raises(plait.UsageError):
            g.allreduce(x, out=out)
        with pytest.raises(plait.MismatchError):
            g.allreduce(out if g.rank else x)
        assert (sys.getrefcount(x), sys.getrefcount(out)) == before

    launch(2).run(work)


@pytest.mark.resources
def test_waiting_and_idling_use_next_to_no_cpu(launch, transport):
    def work(g):
        assert_usable(g)
        check(g, [Case(name, async_op=True) for name in COLLECTIVES])
        g.barrier()
        before = time.process_time()
        if g.rank == 0:
            g.barrier()
        elif g.rank == 1:
            request = g.barrier(async_op=True)
            time.sleep(1)
            request.wait()
        else:
            time.sleep(1)
            idle = time.process_time() - before
            g.barrier()
            return idle
        return time.process_time() - before

    blocked, pending, idle = launch(3, transport).run(work)
    assert max(blocked, pending) < 0.1
    assert idle < 0.02
