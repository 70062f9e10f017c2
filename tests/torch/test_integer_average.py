"""ReduceOp.AVG of integers: the exact average, truncated."""

import random
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from support.process import until
from torch.distributed import _functional_collectives as functional

import plait

AVG = dist.ReduceOp.AVG
DTYPES = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def values(dtype, rank):
    """Sixty of them: the extremes, small ones around zero, and any."""
    limits, chosen = torch.iinfo(dtype), random.Random(rank)
    extremes = [limits.min, limits.max, limits.min + (rank == 0), limits.max - (rank == 0)]
    small = [chosen.randint(max(limits.min, -4), 4) for _ in range(26)]
    return extremes + small + [chosen.randint(limits.min, limits.max) for _ in range(30)]


def average(dtype):
    size = dist.get_world_size()
    columns = zip(*(values(dtype, rank) for rank in range(size)), strict=True)
    return [int(Fraction(sum(column), size)) for column in columns]


def own(dtype):
    return torch.tensor(values(dtype, dist.get_rank()), dtype=dtype)


def every_call(dtype, detach):
    def finished(work, tensor):
        assert work is None or work.wait()
        return tensor.flatten().tolist()

    rank, size, expected = dist.get_rank(), dist.get_world_size(), average(dtype)
    options, share = {"op": AVG, "async_op": detach}, 60 // size
    x = own(dtype).view(6, 10).mT.contiguous().mT
    assert finished(dist.all_reduce(x, **options), x) == expected
    kept = expected if rank == size - 1 else values(dtype, rank)
    x = own(dtype)
    assert finished(dist.reduce(x, size - 1, **options), x) == kept

    out, part = torch.empty(share, dtype=dtype), expected[rank * share :][:share]
    x = own(dtype)
    assert finished(dist.reduce_scatter_single(out, x, **options), out) == part
    assert x.tolist() == values(dtype, rank)
    out = x[rank * share :][:share]
    assert finished(dist.reduce_scatter_single(out, x, **options), out) == part
    out, parts = torch.empty(rank, dtype=dtype), [own(dtype)[:n] for n in range(size)]
    assert finished(dist.reduce_scatter(out, parts, **options), out) == expected[:rank]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_call_and_dtype(ranks, size):
    def work(_):
        for dtype in DTYPES:
            every_call(dtype, detach=False)
            every_call(dtype, detach=True)

    ranks(size).run(work)


def test_coalesced_functional_and_sparse_forms(ranks):
    def work(_):
        world, rank = dist.group.WORLD, dist.get_rank()
        expected = [average(dtype) for dtype in DTYPES * 2]
        xs = [own(dtype) for dtype in DTYPES * 2]
        results = functional.all_reduce_coalesced(xs, "avg", world)
        assert [result.tolist() for result in results] == expected
        parts = functional.reduce_scatter_tensor_coalesced(xs, "avg", [0] * len(xs), world)
        assert [part.tolist() for part in parts] == [each[20 * rank :][:20] for each in expected]
        assert functional.all_reduce(xs[3], "avg", world).tolist() == expected[3]
        with dist._coalescing_manager():
            for x in xs:
                dist.all_reduce(x, AVG)
        assert [x.tolist() for x in xs] == expected

        for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
            for sparse_dim in (1, 2):
                dist.all_reduce(x := own(dtype).view(30, 2).to_sparse(sparse_dim), AVG)
                assert x.dtype == dtype and x.to_dense().flatten().tolist() == average(dtype)
        dist.all_reduce(empty := torch.zeros(3, dtype=torch.int64).to_sparse(), AVG)
        assert empty.to_dense().tolist() == [0] * 3

    ranks(3).run(work)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float8_e4m3fn])
def test_it_does_not_block_and_needs_no_wait(ranks, dtype):
    def work(_):
        def start():
            x = torch.tensor(2 + 4 * dist.get_rank()).to(dtype)
            return x, dist.all_reduce(x, AVG, async_op=True)

        if dist.get_rank() == 1:
            dist.recv(torch.empty(1), 0)
        x, started = start()
        if dist.get_rank() == 0:
            assert not started.is_completed()
            dist.send(torch.empty(1), 1)
        assert started.get_future().wait()[0].item() == 4

        for _ in range(20):
            x = start()[0]
            dist.barrier()
            assert x.item() == 4
        x = start()[0]
        until(lambda: x.item() == 4)

    ranks(2).run(work)


def test_the_ranks_must_agree_on_what_they_asked(ranks):
    def work(_):
        rank = dist.get_rank()
        with raises(plait.MismatchError, "int8", "int32"):
            dist.all_reduce(torch.ones(2, dtype=[torch.int8, torch.int32][rank]), AVG)
        with raises(plait.MismatchError, "avg of torch.int32"):
            x = torch.ones(2, dtype=[torch.int32, torch.int64][rank])
            dist.all_reduce(x, [AVG, dist.ReduceOp.SUM][rank], async_op=True).wait()
        with raises(plait.MismatchError, "float8_e5m2"):
            dist.all_reduce(torch.ones(2).to([torch.float8_e5m2, torch.float32][rank]))
        with raises(plait.UsageError, "bool"):
            dist.all_reduce(torch.ones(2, dtype=torch.bool), AVG)

    ranks(2).run(work)
