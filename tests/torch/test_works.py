"""Works, futures, and the errors that they carry."""

import ctypes
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.commands import run_python
from support.errors import raises
from support.process import signal_after, until
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

import plait


def assert_usable():
    dist.all_reduce(x := torch.ones(3))
    assert x.tolist() == [dist.get_world_size()] * 3


def test_work_advances_while_the_gil_is_held(ranks):
    def work(_):
        x = torch.ones(4_000_000)
        if dist.get_rank() == 1:
            dist.recv(torch.empty(1), 0)
            dist.all_reduce(x)
            return x.unique().tolist()
        dist.all_reduce(x, async_op=True)
        dist.send(torch.empty(1), 1)
        return ctypes.PyDLL(None).pause()  # it keeps the GIL, until the rank is killed

    job = ranks(2)
    job.start(work)
    assert job.results([1]) == [[2]]


def test_a_receive_can_be_polled_and_has_a_future(ranks):
    def work(_):
        if dist.get_rank() == 1:
            dist.barrier()
            return dist.send(torch.ones(2), 0)
        receiving = dist.irecv(torch.zeros(2))
        future = receiving.get_future()
        with raises(plait.Timeout):
            receiving.wait(timedelta(milliseconds=20))
        assert not (receiving.is_completed() or receiving.is_success() or future.done())
        dist.barrier()
        until(receiving.is_completed)
        assert receiving.is_success() and receiving.exception() is None
        return receiving._source_rank(), future.wait()[0].tolist()

    assert ranks(2).run(work)[0] == (1, [1, 1])


def test_a_callback_may_wait_for_another_collective(ranks):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    def work(_):
        time.sleep(0.05 * dist.get_rank())
        first = dist.all_reduce(torch.ones(100_000), async_op=True).get_future()
        return first.then(again).then(again).wait()[0].unique().tolist()

    assert ranks(2).run(work) == [[8]] * 2


def test_many_pending_futures_share_a_thread(ranks):
    def work(_):
        if dist.get_rank() == 1:
            dist.recv(torch.empty(1), 0)
        futures = [
            dist.all_reduce(torch.tensor([n]), async_op=True).get_future() for n in range(200)
        ]
        if dist.get_rank() == 0:
            assert threading.active_count() == 2
            dist.send(torch.empty(1), 1)
        return [int(future.wait()[0]) for future in futures]

    assert ranks(2).run(work) == [list(range(0, 400, 2))] * 2


def test_a_mismatch_reaches_every_way_of_asking(ranks):
    def work(_):
        x = torch.ones(4, dtype=[torch.float32, torch.int32][dist.get_rank()])
        with raises(plait.MismatchError, "float32", "int32") as caught:
            dist.all_reduce(x)
        assert isinstance(caught.value, dist.DistBackendError)
        started = dist.all_reduce(x, async_op=True)
        with raises(RuntimeError, "MismatchError", "int32"):
            started.get_future().wait()
        assert started.is_completed() and not started.is_success()
        assert isinstance(started.exception(), plait.MismatchError)
        with raises(plait.MismatchError):
            started.wait()
        assert_usable()

    ranks(2).run(work)


def gather_unevenly():
    dist.gather(torch.ones(2), [torch.ones(1), torch.ones(3)], 0)


def coalesce_a_bad_pair():
    outs = [torch.ones(2), torch.ones(3 - dist.get_rank()), torch.ones(2)]
    with dist._coalescing_manager():
        for out in outs:
            dist.all_gather_single(out, torch.ones(1))


def reduce_a_dtensor():
    mesh = init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.ones(1), mesh, [Replicate()], src_data_rank=None)
    dist.group.WORLD.allreduce(x)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND), ["band", "float32"]),
        (lambda: dist.all_reduce(torch.ones(1).to_sparse(), dist.ReduceOp.MAX), ["sparse"]),
        (lambda: dist.group.WORLD.allreduce([torch.ones(1)] * 2), ["one tensor"]),
        (lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 2]), ["2 rows"]),
        (gather_unevenly, ["[1, 3]"]),
        (reduce_a_dtensor, [".to_local()"]),
        (coalesce_a_bad_pair, ["3 elements"]),
    ],
)
def test_a_refusal_reaches_the_other_rank_and_breaks_nothing(ranks, refused, words):
    def work(_):
        if dist.get_rank() == 0:
            with raises(plait.UsageError, *words):
                refused()
        else:
            with raises(plait.MismatchError, *words):
                refused() if refused is coalesce_a_bad_pair else dist.barrier()
        assert_usable()

    ranks(2).run(work)


def test_a_death_before_the_first_collective_is_named(ranks):
    def work(_):
        pair = dist.new_group([1, 2])
        with raises(plait.PeerError, ranks=[0]):
            dist.all_reduce(torch.ones(1), group=pair)

    job = ranks(3)
    job.kill(1)
    job.run(work, ranks=[2])


def test_a_subgroup_has_its_own_timeout(ranks):
    def work(_):
        hasty = dist.new_group(timeout=timedelta(milliseconds=200))
        if dist.get_rank() == 0:
            with raises(plait.Timeout, "0.2 s", ranks=[1]):
                dist.barrier(hasty)
        assert_usable()

    ranks(2).run(work)


def test_abort_ends_a_wait_and_a_new_group_can_follow(ranks):
    def work(_):
        doomed = dist.new_group()
        if dist.get_rank() == 0:
            started = dist.all_reduce(torch.ones(1), group=doomed, async_op=True)
            threading.Timer(0.05, dist.distributed_c10d._abort_process_group, [doomed]).start()
            with raises(plait.PeerError, "aborted"):
                started.wait()
        assert_usable()
        dist.barrier(dist.new_group())

    ranks(2).run(work)


def test_ctrl_c_ends_a_barrier(ranks):
    def work(_):
        signal_after(0.1, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()

    ranks(2).run(work, ranks=[0])


def test_monitored_barrier_names_the_absent_and_breaks_nothing(ranks):
    def work(_):
        dist.monitored_barrier()
        if dist.get_rank() in (0, 2):
            with pytest.raises(plait.Timeout, match="monitoredBarrier") as caught:
                dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=True)
            assert caught.value.ranks == [1, 3]
        assert_usable()

    ranks(4).run(work)


def test_the_profiler_sees_each_call(ranks):
    def work(_):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(5))
            dist.all_gather_single(torch.ones(6), torch.ones(3), async_op=True).wait()
        events = [event for event in profile.events() if event.name.startswith("plait:")]
        return [(event.name, event.input_shapes) for event in events]

    assert ranks(2).run(work) == [[("plait:all_reduce", [[5]]), ("plait:all_gather", [[3]])]] * 2


def test_a_receive_s_timeout_counts_from_its_wait(ranks):
    def work(_):
        hasty, x = dist.new_group(timeout=timedelta(seconds=1)), torch.ones(1) * dist.get_rank()
        receiving = None if dist.get_rank() else dist.irecv(x, 1, hasty)
        time.sleep(1.5)
        if dist.get_rank():
            dist.send(x, 0, hasty)
        dist.barrier()
        assert receiving is None or receiving.wait()
        return x.item()

    assert ranks(2).run(work) == [1, 1]


def start_a_mismatch(kind):
    x = torch.ones(2 + dist.get_rank(), dtype=torch.int64)
    if kind == "coalesced":
        return dist.group.WORLD.allreduce_coalesced([x, torch.ones(1)])
    return dist.all_reduce(x, getattr(dist.ReduceOp, kind), async_op=True)


@pytest.mark.parametrize("kind", ["SUM", "AVG", "coalesced"])
def test_a_dropped_work_s_failure_is_raised_once(ranks, kind):
    def work(_):
        for _ in range(10):
            start_a_mismatch(kind)
            with raises(plait.MismatchError, "nobody waited") as caught:
                dist.barrier()
            assert isinstance(caught.value, dist.DistBackendError)
            assert_usable()

            with raises(RuntimeError, "MismatchError"):
                start_a_mismatch(kind).get_future().wait()
            assert_usable()

            future = start_a_mismatch(kind).get_future()
            assert_usable()
            with raises(RuntimeError, "MismatchError"):
                future.wait()

        start_a_mismatch(kind)
        with raises(plait.MismatchError, "nobody waited") as caught:
            dist.destroy_process_group()
        assert isinstance(caught.value, dist.DistBackendError)
        dist.destroy_process_group()

    ranks(2).run(work)


DROPS_A_FAILURE = """
import torch, torch.distributed as dist
dist.init_process_group("plait")
dist.all_reduce(torch.ones(2 + dist.get_rank()), async_op=True)
"""


@pytest.mark.processes
def test_the_exit_raises_a_dropped_work_s_failure(tmp_path):
    (script := tmp_path / "drops.py").write_text(DROPS_A_FAILURE)
    finished = run_python("-m", "plait", "run", "-n", "2", script, patience=90)
    assert finished.returncode != 0 and "MismatchError" in finished.stderr
