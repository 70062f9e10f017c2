"""Tensors of an accelerator: on a stand-in, and with PLAIT_TEST_DEVICE=cuda on a GPU."""

import functools
import os
import runpy
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from support.job import Job

import plait
from plait.torch.backend import pieces

DEVICE = os.environ.get("PLAIT_TEST_DEVICE", "standin")
PIECE_BYTES = 4096
SHORT, LONG = 6, 6 * 1000  # the long one has several pieces, and a shorter last one


@functools.cache
def stand_in():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("stand_in.py"))))


@pytest.fixture(scope="module")
def job():
    def join(_):
        torch.set_num_threads(1)
        pieces.PIECE_BYTES = PIECE_BYTES
        if DEVICE == "standin":
            stand_in().install()
        dist.init_process_group(f"cpu:plait,{DEVICE}:plait")

    with Job(3, start="fork", join=False) as job:
        job.run(join)
        yield job


def every_call(length, device, async_op):
    """What each collective gives for tensors on `device`."""
    rank, size, results = dist.get_rank(), dist.get_world_size(), {}

    def given(count=length, dtype=torch.float32):
        return (torch.arange(count) % 97 * (rank + 1)).to(dtype).to(device)

    def run(name, call, *tensors, **options):
        if work := call(*tensors, **options, async_op=async_op):
            work.wait()
        flat = [t for each in tensors for t in (each if isinstance(each, list) else [each])]
        results[name] = [tensor.cpu().tolist() for tensor in flat if tensor is not None]

    each = lambda: [given() for _ in range(size)]  # noqa: E731
    run("sum", dist.all_reduce, given())
    run("average", dist.all_reduce, given(dtype=torch.int32), op=dist.ReduceOp.AVG)
    run("transposed", dist.all_reduce, given().view(3, -1).t())
    run("broadcast", dist.broadcast, given(), src=1)
    run("reduce", dist.reduce, given(), dst=2)
    run("all_gather", dist.all_gather, each(), given())
    run("all_gather_single", dist.all_gather_single, given(size * length), given())
    run("in place", dist.all_gather_single, x := given(), x.view(size, -1)[rank])
    run("strided", dist.all_gather_single, given(2 * size * length)[::2], given())
    run("reduce_scatter", dist.reduce_scatter, given(), each())
    run("reduce_scatter_single", dist.reduce_scatter_single, given(), given(size * length))
    run("all_to_all", dist.all_to_all, each(), each())
    run("all_to_all_single", dist.all_to_all_single, given(), given())
    sent, received = [length, 0, 2], [[length, 0, 2][rank]] * size
    splits = {"output_split_sizes": received, "input_split_sizes": sent}
    run("uneven", dist.all_to_all_single, given(sum(received)), given(sum(sent)), **splits)
    run("gather", dist.gather, given(), each() if rank == 0 else None)
    run("scatter", dist.scatter, given(), each() if rank == 0 else None)
    sending = dist.isend(given(), (rank + 1) % size)
    results["source"] = dist.recv(x := given())
    sending.wait()
    return results | {"recv": x.cpu().tolist()}


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("length", [SHORT, LONG])
def test_every_call_gives_what_it_gives_whole_on_the_cpu(job, length, async_op):
    def work(_):
        pieces.PIECE_BYTES = 1 << 40
        expected = every_call(length, "cpu", False)
        pieces.PIECE_BYTES = PIECE_BYTES
        assert expected["sum"] == [[index % 97 * 6 for index in range(length)]]
        assert every_call(length, DEVICE, async_op) == expected
        assert every_call(length, DEVICE if dist.get_rank() else "cpu", async_op) == expected

    job.run(work)


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_call_follows_its_callers_stream_and_precedes_all_others(job, length):
    def work(_):
        module = torch.get_device_module(DEVICE)
        x, ones = torch.zeros(length).to(DEVICE), torch.ones(length).to(DEVICE)
        with module.stream(stream := module.Stream()):
            if DEVICE == "standin":
                stream.queue(int, seconds=0.1)
            else:
                torch.cuda._sleep(200_000_000)
            x.copy_(ones)
            future = dist.all_reduce(x, async_op=True).get_future()
        return set(future.wait()[0].cpu().tolist())

    assert job.run(work) == [{3}] * 3


if DEVICE == "standin":

    def test_the_first_piece_is_back_before_the_last_has_left(job):
        def work(_):
            x, first_is_back = torch.ones(LONG).to(DEVICE), threading.Event()
            overlapped = []

            def before_copy(target, source):
                if not target.is_cpu:
                    first_is_back.set()
                elif source.storage_offset() + source.numel() == LONG:
                    overlapped.append(first_is_back.wait(10))

            watcher = stand_in().watcher
            usual, watcher.before_copy = watcher.before_copy, before_copy
            dist.all_reduce(x)
            watcher.before_copy = usual
            return overlapped, set(x.cpu().tolist())

        assert job.run(work) == [([True], {3})] * 3


def test_ranks_that_disagree_on_a_long_call_do_not_go_on_out_of_step(job):
    def work(_):
        group = dist.new_group()
        with raises(plait.Error):
            dist.all_reduce(torch.ones(LONG * (1 + dist.get_rank())).to(DEVICE), group=group)
        with raises(plait.PeerError, "aborted"):
            dist.all_reduce(torch.ones(1), group=group)
        with raises(plait.MismatchError, "count=6", "count=12"):
            dist.all_reduce(torch.ones(SHORT * (1 + dist.get_rank())).to(DEVICE))
        with raises(plait.UsageError, "does not fit"):
            dist.all_gather_single(torch.ones(LONG).to(DEVICE), torch.ones(LONG).to(DEVICE))

    job.run(work)
