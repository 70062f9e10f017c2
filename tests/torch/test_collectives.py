"""What torch's own suite leaves out: dtypes, strides, uneven and coalesced forms, overloads."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from torch.distributed import ReduceOp
from torch.testing import assert_close

import plait
import plait.torch

SIZE = 3
REDUCED = """uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
    complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"""


def of(rank, *shape):
    """Different at every rank and position."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 8.0 + rank + 1).view(shape)


def total(*shape):
    return sum(of(rank, *shape) for rank in range(SIZE))


def same(got, expected):
    assert_close(got, expected, rtol=0, atol=0)


def finish(work):
    assert work is None or work.wait()


def every_call(make, detach):
    """`make` gives a tensor with the values of its argument."""
    rank, everyone = dist.get_rank(), range(SIZE)
    options = {"async_op": detach}

    def blank(*shape):
        return make(torch.zeros(shape))

    finish(dist.all_reduce(x := make(of(rank, 6, 4)), **options))
    same(x, total(6, 4))
    finish(dist.reduce(x := make(of(rank, 6, 4)), 1, **options))
    same(x, total(6, 4) if rank == 1 else of(rank, 6, 4))
    finish(dist.broadcast(x := make(of(rank, 6, 4)), 2, **options))
    same(x, of(2, 6, 4))

    x, blocks = make(of(rank, 6, 4)), [of(r, 6, 4) for r in everyone]
    finish(dist.all_gather(outs := [blank(6, 4) for _ in everyone], x, **options))
    same(outs, blocks)
    finish(dist.all_gather_single(out := blank(SIZE, 6, 4), x, **options))
    same(out, torch.stack(blocks))
    outs = [blank(6, 4) for _ in everyone] if rank == 1 else None
    finish(dist.gather(x, outs, 1, **options))
    same(outs, blocks if rank == 1 else None)
    finish(dist.scatter(out := blank(6, 4), outs, 1, **options))
    same(out, blocks[rank])

    finish(dist.reduce_scatter_single(out := blank(2, 4), x, **options))
    same(out, total(6, 4).chunk(SIZE)[rank])
    finish(dist.reduce_scatter(out := blank(2, 4), list(x.chunk(SIZE)), **options))
    same(out, total(6, 4).chunk(SIZE)[rank])
    parts = [block.chunk(SIZE)[rank] for block in blocks]
    finish(dist.all_to_all_single(out := blank(6, 4), x, **options))
    same(out, torch.cat(parts))
    outs = [blank(2, 4) for _ in everyone]
    finish(dist.all_to_all(outs, list(x.chunk(SIZE)), **options))
    same(outs, parts)

    sending = dist.isend(x, (rank + 1) % SIZE)
    source = dist.recv(out := blank(6, 4))
    assert source == (rank - 1) % SIZE
    finish(sending)
    same(out, blocks[rank - 1])
    same(x, blocks[rank])


def transposed(values):
    return values.mT.contiguous().mT if dist.get_rank() else values.clone()


def gapped(values):
    return torch.stack([values, values], -1)[..., 0]


def parameter(values):
    return torch.nn.Parameter(values.clone())


@pytest.mark.parametrize("detach", [False, True])
def test_every_call_in_every_layout(ranks, detach):
    def work(_):
        for make in (torch.clone, torch.clone, transposed, gapped, parameter):
            every_call(make, detach)
        with torch.inference_mode():
            every_call(torch.clone, detach)

    ranks(SIZE).run(work)


def test_nothing_outside_a_view_is_written(ranks):
    def work(_):
        matrix = torch.arange(4.0).view(2, 2) + 10 * dist.get_rank()
        dist.broadcast(matrix[:, 0], 1)
        return matrix.tolist()

    assert ranks(2).run(work)[0] == [[10, 1], [12, 3]]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype(ranks):
    def work(_):
        rank = dist.get_rank()
        for name in REDUCED.split():
            for detach in (False, True):
                x = torch.tensor([rank, 1, 2 * rank]).to(getattr(torch, name))
                out = torch.empty_like(x[:1])
                finish(dist.reduce_scatter_single(out, x, async_op=detach))
                finish(dist.all_reduce(x, async_op=detach))
                assert x.to(torch.complex128).tolist() == [3, 3, 6], name
                assert out.to(torch.complex128).tolist() == [[3, 3, 6][rank]], name
        for dtype in [d for d in vars(torch).values() if isinstance(d, torch.dtype)]:
            if not str(dtype).startswith("torch.q"):
                bits = torch.full((dtype.itemsize,), rank % 2, dtype=torch.uint8)
                plait.torch.group().broadcast(bits.view(dtype), root=1)
                assert bits.all(), dtype

    ranks(SIZE).run(work)


def test_half_precision_rounds_once_and_bool_stays_bool(ranks):
    def work(_):
        dist.all_reduce(x := torch.full((99,), 1 if dist.get_rank() else 256, dtype=torch.bfloat16))
        dist.all_reduce(mean := torch.full((9,), 40000, dtype=torch.float16), ReduceOp.AVG)
        dist.all_reduce(flags := torch.tensor([True, False]))
        return x.unique().tolist(), mean.unique().tolist(), flags.view(torch.uint8).tolist()

    assert ranks(4).run(work) == [([260], [40000], [1, 0])] * 4


def test_premultiplied_sum(ranks):
    def work(_):
        rank = dist.get_rank()
        for factor in (0.5, torch.tensor([0.5])):
            op = dist._make_nccl_premul_sum(factor)
            x, out = of(rank, 6), torch.empty(2)
            finish(dist.reduce_scatter_single(out, x, op, async_op=True))
            same(out, total(6).chunk(SIZE)[rank] / 2)
            dist.reduce(x, 0, op)
            same(x, of(rank, 6) if rank else total(6) / 2)
            dist.all_reduce(x := of(rank, 6), op)
            same(x, total(6) / 2)
        with raises(plait.UsageError, "PREMUL_SUM", "torch.int64"):
            dist.all_reduce(torch.arange(3), op)

    ranks(SIZE).run(work)


def test_uneven_forms(ranks):
    def work(_):
        rank, everyone = dist.get_rank(), range(SIZE)
        dist.all_gather(outs := [torch.empty(r, 2) for r in everyone], of(rank, rank, 2))
        same(outs, [of(r, r, 2) for r in everyone])
        dist.reduce_scatter(out := torch.empty(rank), [of(rank, r) for r in everyone])
        same(out, total(rank))
        out = torch.empty(SIZE * rank, 2)
        dist.all_to_all_single(out, of(rank, 3, 2), input_split_sizes=[0, 1, 2])
        same(out, torch.cat([of(r, 3, 2).split([0, 1, 2])[rank] for r in everyone]))
        dist.all_to_all_single(flat := torch.empty(out.numel()), of(rank, 3, 2), None, [0, 1, 2])
        same(flat, out.flatten())
        dist.reduce_scatter_single(out := torch.empty(4), of(rank, 2, 6))
        same(out, total(12).chunk(SIZE)[rank])
        dist.all_gather_single(out := torch.empty(SIZE, 0, 2), torch.empty(1, 0, 2))

    ranks(SIZE).run(work)


def test_the_input_may_be_part_of_the_output(ranks):
    def work(_):
        for count in (5, 300_000):
            out = torch.zeros(SIZE, count)
            dist.all_gather_single(out, out[dist.get_rank()].copy_(of(dist.get_rank(), count)))
            same(out, torch.stack([of(r, count) for r in range(SIZE)]))
            out.untyped_storage().resize_(0)  # as FSDP does

    ranks(SIZE).run(work)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_coalesced_forms(ranks, device):
    def work(_):
        rank = dist.get_rank()
        xs = [of(rank, 3), of(rank, 6).double(), of(rank, 3, 3)]
        totals = [total(3), total(6).double(), total(3, 3)]
        parts = [x.new_empty(x.numel() // SIZE) for x in xs]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for part, x in zip(parts, xs, strict=True):
                dist.reduce_scatter_single(part, x)
        manager.wait()
        outs = [torch.empty_like(x) for x in xs]
        with dist._coalescing_manager(device=device):
            for out, part in zip(outs, parts, strict=True):
                dist.all_gather_single(out, part)
        with dist._coalescing_manager(device=device):
            for x in xs:
                dist.all_reduce(x)
        same(outs, totals)
        same(xs, totals)

    ranks(SIZE).run(work)


def test_sparse_allreduce(ranks):
    def entries(rank):
        rows = torch.tensor([[], [4, 1, 4], [1, 0]][rank], dtype=torch.long)
        return torch.sparse_coo_tensor(rows[None], of(rank, len(rows), 2), (5, 2))

    def work(_):
        dense = sum(entries(rank).to_dense() for rank in range(SIZE))
        for op, divisor in [(ReduceOp.SUM, 1), (ReduceOp.AVG, SIZE)]:
            x = entries(dist.get_rank())
            [result] = dist.all_reduce(x, op, async_op=True).get_future().wait()
            assert result is x and x.is_sparse
            same(x.to_dense(), dense / divisor)
        with raises(plait.MismatchError, "shape=(2,)", "shape=(3,)"):
            dist.all_reduce(torch.ones(2 + dist.get_rank() % 2).to_sparse())

    ranks(SIZE).run(work)


def test_short_forms(ranks):
    def work(_):
        group, rank, minute = dist.group.WORLD, dist.get_rank(), timedelta(minutes=1)
        finish(group.allreduce(x := of(rank, 3)))
        same(x, total(3))
        finish(group.allreduce([x := of(rank, 3)], ReduceOp.MAX, minute))
        same(x, of(2, 3))
        finish(group.reduce(x := of(rank, 3), root=1, op=ReduceOp.MIN))
        same(x, of(2 * (rank == 2), 3))
        finish(group.broadcast(tensor=(x := of(rank, 3)), root=1))
        same(x, of(1, 3))
        outs = [torch.empty(3) for _ in range(SIZE)]
        finish(group.allgather(input_tensor=of(rank, 3), output_tensors=outs, timeout=minute))
        same(outs, [of(r, 3) for r in range(SIZE)])
        finish(group.scatter(x, outs if rank == 2 else [], 2))
        same(x, of(rank, 3))
        finish(group.alltoall_base(out := torch.empty(3), x, [], []))
        same(out, torch.stack(outs)[:, rank])
        finish(group.barrier())
        finish(group.barrier(minute))

    ranks(SIZE).run(work)


def test_a_rank_can_send_to_itself(ranks):
    def work(_):
        out, rank = torch.empty(100_000), dist.get_rank()
        for started in [dist.isend(of(rank, 100_000), rank), dist.irecv(out, rank)]:
            finish(started)
        same(out, of(rank, 100_000))

    ranks(2).run(work)


def test_the_group_behind_takes_tensors(ranks):
    def work(_):
        pair = dist.new_group([0, 2])
        if dist.get_rank() == 1:
            with raises(plait.UsageError, "this rank"):
                plait.torch.group(pair)
            return None
        g = plait.torch.group(pair)
        x = torch.full((2,), g.rank + 1, dtype=torch.bfloat16)
        joined = g.allgather(x)
        dist.all_reduce(x, group=pair)
        assert g.allreduce(x) is x and joined.dtype == torch.bfloat16
        return g.parent_ranks, joined.tolist(), x.tolist()

    assert ranks(SIZE).run(work)[::2] == [([0, 2], [1, 1, 2, 2], [6, 6])] * 2


def test_a_repeated_call_takes_the_shortcut_with_the_same_result(ranks):
    def work(_):
        from plait.torch.backend import reductions

        def refuse(*_):
            raise AssertionError("the call went the general way")

        def results():
            found = []
            for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "AVG"):
                x = torch.tensor([6, 3]) + 6 * dist.get_rank()
                x, out = (x.float(), torch.zeros(1)) if op == "AVG" else (x, torch.tensor([0]))
                dist.reduce_scatter_single(out, x, getattr(dist.ReduceOp, op))
                dist.all_reduce(x, getattr(dist.ReduceOp, op), async_op=True).wait()
                found.append((x.tolist(), out.item()))
            return found

        general = results()
        reductions.plain_operator = refuse
        assert results() == general
        return [whole for whole, _ in general]

    wanted = [[18, 12], [72, 27], [6, 3], [12, 9], [4, 1], [14, 11], [10, 10], [9, 6]]
    assert ranks(2).run(work) == [wanted] * 2
