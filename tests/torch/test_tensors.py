"""Shapes that differ between ranks, and tensors that mean more than their bytes."""

import contextlib
import mmap

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.testing._internal.two_tensor import TwoTensor

import plait
import plait.torch
from _plait_torch.patches import has_python_backends


def on_root(tensors):
    return None if dist.get_rank() else tensors


def exchange(x):
    dist.recv(x, 0) if dist.get_rank() else dist.send(x, 1)


def coalesced(x):
    with dist._coalescing_manager():
        dist.all_reduce(torch.ones(4, 5))
        dist.all_reduce(x)


def pair(x):
    return [x.clone(), x.clone()]


def flat(x, blocks):
    return x.new_zeros(blocks * x.numel())


CALLS = {
    "all_reduce": dist.all_reduce,
    "async": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "integers": lambda x: dist.all_reduce(x.long(), ReduceOp.AVG),
    "float8": lambda x: dist.all_reduce(x.to(torch.float8_e5m2)),
    "premultiplied": lambda x: dist.all_reduce(x, dist._make_nccl_premul_sum(0.5)),
    "coalesced": lambda x: dist.group.WORLD.allreduce_coalesced(pair(x)).wait(),
    "functional": lambda x: functional.all_reduce(x, "sum", dist.group.WORLD).wait(),
    "reduce": lambda x: dist.reduce(x, 0),
    "adasum": lambda x: plait.torch.adasum(pair(x)),
    "broadcast": lambda x: dist.broadcast(x, 0),
    "all_gather": lambda x: dist.all_gather(pair(x), x),
    "all_gather to flat": lambda x: dist.all_gather(pair(flat(x, 1)), x),
    "all_gather of flat": lambda x: dist.all_gather(pair(x), flat(x, 1)),
    "all_gather_single": lambda x: dist.all_gather_single(flat(x, 2), x),
    "gather": lambda x: dist.gather(x, on_root(pair(x)), 0),
    "scatter": lambda x: dist.scatter(x, on_root(pair(x)), 0),
    "reduce_scatter": lambda x: dist.reduce_scatter(x, pair(x)),
    "all_to_all": lambda x: dist.all_to_all(pair(x), pair(x)),
    "rows": lambda x: dist.all_to_all_single(*pair(torch.stack(pair(x))), [1, 1], [1, 1]),
}
OF_BLOCKS = {
    "reduce_scatter_single": lambda x: dist.reduce_scatter_single(torch.zeros(6), x),
    "all_to_all_single": lambda x: dist.all_to_all_single(torch.zeros(12), x),
}


def test_shapes_that_differ_are_an_error(ranks):
    def work(_):
        rank = dist.get_rank()
        x = torch.ones([(2, 3), (3, 2)][rank])
        uneven = {
            "uneven": lambda x: dist.all_gather(
                [x.clone(), torch.ones(7)], x if not rank else torch.ones(7)
            )
        }
        for name, call in (CALLS | uneven | {"manager": coalesced}).items():
            with pytest.raises(plait.MismatchError, match="shape"):
                call(x)
                pytest.fail(name)
        for call in OF_BLOCKS.values():
            for blocks in (
                torch.stack(pair(x)),
                torch.cat(pair(x)),
                torch.ones([(2, 6), (6, 2)][rank]),
            ):
                with raises(plait.MismatchError, "shape"):
                    call(blocks)
        if rank:
            with raises(plait.MismatchError, "shape"):
                exchange(x)
        else:
            exchange(x)

    ranks(2).run(work)


def test_a_rank_s_own_tensors_must_match(ranks):
    def work(_):
        x, other = torch.ones(2, 3), pair(torch.ones(3, 2))
        for call in (
            lambda: dist.all_gather(other, x),
            lambda: dist.reduce_scatter(x, other),
            lambda: dist.all_to_all(other, pair(x)),
            lambda: dist.gather(x, on_root(other), 0),
            lambda: dist.scatter(x, on_root(other), 0),
        ):
            with raises(plait.Error, "(2, 3) and (3, 2)"):
                call()

    ranks(2).run(work)


def test_shapes_that_mean_the_same_match(ranks):
    def work(_):
        rank = dist.get_rank()
        for shape in [(2, 1, 3), (1, 2, 3), (6,), (6, 1)]:
            for name, call in CALLS.items():
                if name != "rows" or 6 not in shape:  # a stack of flat tensors is not flat
                    call(torch.ones(shape if rank else (2, 3)))
            exchange(torch.ones(shape if rank else (2, 3)))
        for shape in [(2, 2, 3), (2, 1, 2, 3), (12,)]:
            x = torch.arange(12.0).view(shape if rank else (4, 3))
            dist.reduce_scatter_single(out := torch.empty(2, 3), x)
            assert out.equal(2 * x.view(2, 2, 3)[rank])
            dist.all_to_all_single(out := torch.empty_like(x), x)
            assert out.view(2, 6).equal(x.view(2, 6)[[rank, rank]])
        each = [torch.ones(2, 3), torch.full((3, 2), 2.0)]
        dist.all_gather(outs := [tensor * 0 for tensor in each], each[rank])
        assert all(map(torch.equal, outs, each))
        dist.all_to_all(outs := pair(each[rank] * 0), each)
        assert all(out.equal(each[rank]) for out in outs)

    ranks(2).run(work)


def test_lazy_and_expanded_inputs_travel_by_value(ranks):
    def work(_):
        z = torch.tensor([1 + 2j, 3 - 4j])
        inputs = [z.conj(), z.conj().imag, torch._neg_view(torch.tensor([3, -4])), z[:1].expand(2)]
        group = dist.group.WORLD  # torch's functions refuse a conjugated tensor themselves
        for x in inputs:
            values = torch.tensor(x.tolist())
            group.allgather(outs := pair(values * 0), x).wait()
            group.all_gather_single(joined := flat(values, 2), x).wait()
            assert torch.cat(outs).equal(joined) and joined.equal(values.repeat(2))
            for op, factor in [(ReduceOp.SUM, 2), (ReduceOp.AVG, 1)]:
                group.reduce_scatter(out := values * 0, [x, x], op).wait()
                assert out.equal(values * factor)
            out = values * 0 if dist.get_rank() else x
            (group.recv([out], 0, 0) if dist.get_rank() else group.send([out], 1, 0)).wait()
            assert out.equal(values)
            group.broadcast(out := values * 0 if dist.get_rank() else x, 0).wait()
            assert out.equal(values)

    ranks(2).run(work)


def freed():
    whole = torch.ones(1000)
    view = whole[996:]
    whole.untyped_storage().resize_(0)
    return view


def test_a_wrapper_subclass_is_carried_where_the_dispatcher_unwraps_it(ranks):
    def work(_):
        x = TwoTensor(torch.full((4,), 1.0 + dist.get_rank()), torch.full((4,), 10.0))
        if has_python_backends():
            dist.all_reduce(x)
            assert (x.a.tolist(), x.b.tolist()) == ([3] * 4, [20] * 4)
        else:
            with pytest.raises(plait.UsageError):
                dist.all_reduce(x)

    ranks(2).run(work)


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_carried_is_refused(ranks, tmp_path):
    def work(_):
        ones = torch.ones(4)
        unreadable = [
            torch.quantize_per_tensor(ones, 0.5 + dist.get_rank(), 0, torch.qint8),
            torch.nested.nested_tensor([ones[:1], ones[1:]]),
            torch.nested.nested_tensor([ones[:1], ones[1:]], layout=torch.jagged),
            torch.masked.masked_tensor(ones, ones > 0),
            ones.view(2, 2).to_sparse_csr(),
            ones.to_mkldnn(),
            torch._efficientzerotensor(4),
            freed(),
        ]
        with (tmp_path / "file").open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 16, prot=mmap.PROT_READ)
        unwritable = [
            torch.ones(4, dtype=torch.cfloat).conj(),
            torch._neg_view(ones),
            ones[:1].expand(4),
            torch.ones(1, dtype=torch.int64).expand(4),
            torch.ones(1).to(torch.float8_e5m2).expand(4),
            ones.as_strided((2, 2), (1, 1)),
            torch.frombuffer(mapping, dtype=torch.int32),
        ]
        group, peer = dist.group.WORLD, 1 - dist.get_rank()
        for x in unreadable + unwritable:
            plain = ones.to(x.dtype) if not x.is_quantized else ones
            for call, *arguments in [
                (group.allreduce, x),
                (group.allreduce, [x], ReduceOp.AVG),
                (group.allreduce_coalesced, [x]),
                (group.allgather, [x, plain.clone()], plain),
                (group.reduce_scatter_single, x, plain.repeat(2)),
                (group.recv, [x], peer, 0),
            ]:
                with pytest.raises(plait.UsageError):
                    call(*arguments).wait()
        for x in unreadable:
            with pytest.raises(plait.UsageError):
                group.send([x], peer, 0)
            with pytest.raises(plait.UsageError):
                group.reduce_scatter_single(torch.ones(2), x)
        dist.barrier()

    (tmp_path / "file").write_bytes(bytes(16))
    ranks(2).run(work)


@pytest.mark.parametrize("op", [ReduceOp.SUM, ReduceOp.AVG])
def test_freeing_a_tensor_during_its_call_crashes_nothing(ranks, op):
    def work(_):
        x = torch.ones(1 << 20, dtype=torch.int32)
        if dist.get_rank() == 1:
            dist.recv(torch.empty(1), 0)
            dist.all_reduce(x, op)
            return x.unique().tolist()
        started = dist.all_reduce(x, op, async_op=True)
        with contextlib.suppress(RuntimeError):
            x.untyped_storage().resize_(0)
        dist.send(torch.empty(1), 1)
        with contextlib.suppress(plait.UsageError):
            started.wait()
        return None

    assert ranks(2).run(work)[1] == [2 if op == ReduceOp.SUM else 1]


def test_shared_tensors(ranks):
    def work(_):
        g = plait.torch.group()
        t = plait.torch.empty(600, 1000, dtype=torch.bfloat16).fill_(g.rank + 1)
        assert (t.shape, t.dtype, t._base) == ((600, 1000), torch.bfloat16, None)
        dist.all_reduce(t[100:])
        assert t[100:].eq(3).all() and t[:100].eq(g.rank + 1).all()
        assert g.stats()["bytes_shared"] >= t[100:].nbytes * 0.9
        weight = plait.torch.empty((2000,), requires_grad=True)
        assert weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32
        assert plait.torch.empty(0, 3).shape == (0, 3)
        with pytest.raises(plait.UsageError, match="size"):
            plait.torch.empty(-1)

    ranks(2).run(work)
