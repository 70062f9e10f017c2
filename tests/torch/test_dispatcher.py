"""What needs torch's dispatcher or a real backend. On torch 2.13 it works too, or says why not."""

import json
import os
import pickle
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import plait
import plait.torch
from _plait_torch.patches import has_python_backends

IS_REAL = has_python_backends()


def summed(group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    return int(x)


def test_the_release_is_told_by_what_it_can_do():
    assert (torch.__version__.split(".")[:2] != ["2", "13"]) == IS_REAL


def test_a_dispatch_mode_sees_the_calls_and_their_works_still_answer(ranks):
    def work(_):
        seen = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(str(function))
                return function(*args, **(kwargs or {}))

        x, y, peer = torch.ones(2), torch.zeros(2), 1 - dist.get_rank()
        with warnings.catch_warnings(record=True) as warned, Watch():
            started = dist.all_reduce(x, async_op=True)
            while not started.is_completed():
                time.sleep(0.001)
            sending = dist.isend(x, peer)
            assert dist.recv(y) == peer and sending.wait()
            dist.barrier()
            with raises(plait.MismatchError):
                dist.broadcast(torch.ones(1 + peer), 0)
        assert y.tolist() == [2, 2]
        calls = [name.split(".")[1] for name in seen if name.startswith("c10d.")]
        return calls, {str(each.message) for each in warned}

    calls, warned = ranks(2).run(work)[0]
    if IS_REAL:
        assert calls == ["allreduce_", "send", "recv_any_source_", "barrier", "broadcast_"]
    else:
        assert warned == {"Watch does not see plait's collectives: that needs torch 2.14"}


def test_tensors_without_data_send_nothing(ranks):
    def work(_):
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(3, device="meta"))
            dist.all_gather_single(torch.ones(6, device="meta"), torch.ones(3, device="meta"))
            with FakeTensorMode():
                dist.all_reduce(torch.ones(3))
        return summed()

    assert ranks(2).run(work) == [2, 2]


def test_backward_through_a_collective_warns(ranks):
    def work(_):
        weight = torch.ones(1, requires_grad=True)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            with torch.no_grad():
                dist.all_reduce(weight)
            (weight * 2).backward()
            assert not warned
            dist.all_reduce(hidden := weight * 2)
            hidden.backward()
        return hidden.item(), "autograd kernel was not registered" in str(warned[0].message)

    assert ranks(2).run(work) == [(8, True)] * 2


def test_torch_sets_the_timeout_and_reads_the_options(ranks):
    def work(_):
        group = dist.new_group(timeout=timedelta(seconds=50))
        options = group._get_backend(torch.device("cpu")).options
        assert (options.backend, options._timeout.seconds) == ("plait", 50)
        assert options.global_ranks_in_group == [0, 1]
        change = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)
        change(timedelta(seconds=0.2), group)
        if dist.get_rank() == 0:
            with raises(plait.Timeout, "0.2 s"):
                summed(group)
        return summed()

    assert ranks(2).run(work) == [2, 2]


def test_the_flight_recorder(ranks):
    def work(_):
        os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
        with warnings.catch_warnings(record=True) as warned:
            group = dist.new_group(group_desc="recorded")
        dist.all_reduce(torch.ones(2, 3), group=group)
        dist.broadcast(torch.ones(4), 0, group=group, async_op=True).wait()
        entries = pickle.loads(c10d._dump_fr_trace()).get("entries", [])
        assert len(json.loads(c10d._dump_fr_trace_json()).get("entries", [])) == len(entries)
        dist.destroy_process_group(group)
        fields = "profiling_name", "input_sizes", "collective_seq_id"
        rows = [(entry["process_group"][1], *map(entry.get, fields)) for entry in entries]
        return rows, [str(each.message) for each in warned]

    rows, warned = ranks(2).run(work)[0]
    if IS_REAL:
        assert [(row[0], row[1].partition(":")[2], *row[2:]) for row in rows] == [
            ("recorded", "allreduce", [[2, 3]], 1),
            ("recorded", "broadcast", [[4]], 2),
        ]
    else:
        assert warned == ["the flight recorder has entries for plait's calls only from torch 2.14"]


@pytest.mark.parametrize("backend", ["cpu:plait,cuda:gloo", "cuda:plait,cpu:gloo"])
def test_a_mixed_group(ranks, backend):
    def work(_):
        if not IS_REAL:
            with raises(plait.UsageError, backend, "torch 2.14", 'new_group(backend="plait")'):
                dist.new_group(backend=backend)
            return summed()
        group = dist.new_group(backend=backend)
        total = summed(group)
        dist.barrier(group)
        plaits_calls = group.backend._get_sequence_number_for_group()
        assert plaits_calls == (2 if backend.startswith("cpu:plait") else 0)
        other = group._get_backend(torch.device(backend.split(",")[1].partition(":")[0]))
        assert isinstance(other, dist.ProcessGroupGloo)
        return total

    assert ranks(2).run(work) == [2, 2]


def test_split_and_shrink(ranks):
    def work(_):
        if not IS_REAL:
            with raises(plait.UsageError, "torch 2.14"):
                dist.group.WORLD.split_group([0, 1])
            with pytest.raises(TypeError, match="does not support shrinking"):
                dist.shrink_group([1])
            return
        pair = dist.group.WORLD.split_group([0, 2], group_name="pair")
        assert (pair is None) == (dist.get_rank() == 1)
        if pair is not None:
            pair.allreduce(x := torch.ones(1)).wait()
            assert (int(x), pair.size(), pair.name()) == (2, 2, "plait")
        summed()

    def shrink(_):  # apart, since an abort also ends a call that a slower rank is still in
        if dist.get_rank() == 1:
            return plait.torch.group().abort()
        with raises(plait.PeerError):
            summed()
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        assert dist.group.WORLD.name() == "plait"
        return summed(), plait.torch.group().size

    job = ranks(3)
    job.run(work)
    if IS_REAL:
        assert job.run(shrink) == [(2, 2), None, (2, 2)]


if IS_REAL:

    def test_hooks_and_debugging_tools_see_every_call(ranks):
        def work(_):
            from torch.distributed.tensor.debug import CommDebugMode

            hooked, checked, seen = dist.new_group(), dist.new_group(), []
            hooked.register_pre_hook(1, lambda arguments: seen.append(arguments.name))
            assert summed(hooked) == 2 and len(seen) == 1
            c10d.NanCheckHook.attach(checked)
            with pytest.raises(RuntimeError, match="NaN"):
                dist.all_reduce(torch.tensor([torch.nan]), group=checked)
            with CommDebugMode() as mode:
                summed()
            assert {str(op): n for op, n in mode.get_comm_counts().items()} == {
                "c10d.allreduce_": 1
            }
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            detailed = dist.new_group()
            with pytest.raises(RuntimeError, match="Detected mismatch"):
                dist.all_reduce(torch.ones(1 + dist.get_rank()), group=detailed)
            dist.gather_single(torch.ones(1), into := torch.zeros(2), group=detailed)
            return summed(detailed), into.tolist()

        assert ranks(2).run(work) == [(2, [1, 1]), (2, [0, 0])]


def test_forked_children_make_groups_of_their_own(ranks):
    def work(_):
        if not (child := os.fork()):
            try:
                os._exit(summed(dist.new_group()) + summed(dist.new_group()))
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), summed()

    assert ranks(2).run(work) == [(4, 2)] * 2


def test_a_process_group_from_a_store(ranks, tmp_path):
    def work(_):
        rank, sums = dist.get_rank(), []
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for attempt in range(2):
            prefixed = dist.PrefixStore(f"{attempt}/", store)
            group = plait.torch.process_group(prefixed, 1 - rank, 2, name="own")
            assert (group.rank(), group.size(), group.group_name) == (1 - rank, 2, "own")
            model = torch.nn.Linear(1, 1, bias=False)
            ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            ddp(torch.tensor([rank * 4.0])).backward()
            sums += [summed(group), model.weight.grad.item()]
            group.shutdown()
        with raises(plait.UsageError, "rank"):
            plait.torch.process_group(store, 2, 2)
        return sums, dist.is_initialized()

    assert ranks(2).run(work) == [([2, 2, 2, 2], False)] * 2
