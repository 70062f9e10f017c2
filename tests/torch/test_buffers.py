"""DDP's buckets and FSDP2's buffers lie in shared arrays, and users' tensors never do."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import plait.torch
from plait.torch.backend import buffers

WIDTH = 512
WEIGHT_BYTES = WIDTH * WIDTH * 4


def shared_ranges():
    with open("/proc/self/maps") as lines:  # noqa: PTH123
        spans = [line.split()[0].split("-") for line in lines if "plait-arrays" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_shared(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return any(tensor.data_ptr() in each for each in shared_ranges())


def trained(wrap):
    """The model after three steps, and the bytes that peers read in shared arrays in each."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))))
    optimizer, shared = torch.optim.SGD(model.parameters(), lr=0.1), []
    for x in torch.randn(3, 2, WIDTH)[:, dist.get_rank()]:
        before = plait.torch.group().stats()["bytes_shared"]
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        shared.append(plait.torch.group().stats()["bytes_shared"] - before)
    return model, shared


def unshared(wrap):
    usual, buffers._LEAST_BYTES = buffers._LEAST_BYTES, 1 << 60
    model, shared = trained(wrap)
    buffers._LEAST_BYTES = usual
    assert shared == [0, 0, 0]
    return model


@pytest.mark.parametrize("as_view", [False, True])
def test_ddps_buckets(ranks, as_view):
    def work(_):
        def wrap(model):
            return DistributedDataParallel(model, gradient_as_bucket_view=as_view)

        plain, (model, shared) = unshared(wrap), trained(wrap)
        assert shared == [2 * WEIGHT_BYTES] * 3  # before the buckets are rebuilt, and after
        for own, other in zip(model.parameters(), plain.parameters(), strict=True):
            assert torch.equal(own, other)
            assert (is_shared(own), is_shared(own.grad)) == (False, as_view)
        gradient = own.grad.numpy()
        at_fork, (reading, writing) = gradient.copy(), os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(int((gradient != at_fork).any()))
        gradient += 1
        os.write(writing, b"x")
        return os.waitpid(child, 0)[1]

    assert ranks(2).run(work) == [0, 0]


def test_fsdps_buffers(ranks):
    def work(_):
        def wrap(model):
            mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
            return model

        plain, (model, shared) = unshared(wrap), trained(wrap)
        # Half of each weight goes out in two allgathers and a reduce_scatter.
        assert shared[1:] == [3 * WEIGHT_BYTES] * 2
        for own, other in zip(model.parameters(), plain.parameters(), strict=True):
            assert torch.equal(own.to_local(), other.to_local())
            assert not is_shared(own) and not is_shared(own.grad)
        assert 1 <= len(dist.group.WORLD.backend.buffer_pool._idle) <= 4

    ranks(2).run(work)


def test_the_pool_lends_a_block_to_one_tensor_at_a_time():
    pool = buffers.Pool()
    first = pool.take([1 << 16], torch.float32)
    address, view = first.data_ptr(), first[5:]
    del first
    second = pool.take([1 << 16], torch.float32)
    assert second.data_ptr() != address and is_shared(second)
    del view
    assert pool.take([1 << 15], torch.int16).data_ptr() == address
    assert pool.take([1 << 18], torch.int16).shape == (1 << 18,)
    assert [len(block) for block in pool._idle] == [1 << 19]
