"""`redistribute`."""

import itertools

import torch
from support.cases import by_turns
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

from plait.torch import redistribute


def test_redistribute_matches_dtensors_forward_and_backward(ranks):
    def work(_):
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
        whole = torch.arange(35.0).view(5, 7)
        plain = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
        sources = [*plain[1::2], (Partial(), Shard(1))]
        for source, target in by_turns(itertools.product(sources, plain[::2])):
            results = []
            for move in (redistribute, lambda x, to: x.redistribute(mesh, to)):
                cuts = [Replicate() if each.is_partial() else each for each in source]
                local = distribute_tensor(whole, mesh, cuts).to_local().clone().requires_grad_()
                y = move(
                    DTensor.from_local(local, mesh, source, shape=whole.shape, stride=(7, 1)),
                    target,
                )
                (y * y).sum().full_tensor().backward()
                assert y.placements == target
                results.append((y.to_local().tolist(), local.grad.tolist()))
            assert results[0] == results[1], (source, target)

    ranks(4).run(work)


def test_redistribute_keeps_a_meshs_order_and_takes_part_of_the_world(ranks):
    def work(_):
        for order in ([3, 1, 2, 0], [[2], [0]]):
            mesh = DeviceMesh("cpu", order)
            if (place := mesh.get_coordinate()) is not None:
                x = DTensor.from_local(torch.arange(4), mesh, [Replicate()] * mesh.ndim)
                cut = redistribute(x, [Shard(-1)] * mesh.ndim)
                assert cut.to_local()[0] == place[0] * 4 // mesh.size()
                assert redistribute(cut, x.placements).to_local().tolist() == [0, 1, 2, 3]

    ranks(4).run(work)


def test_what_torchs_operators_make(ranks):
    def work(_):
        mesh, x = DeviceMesh("cpu", [[0, 1], [2, 3]]), torch.arange(48.0).view(6, 8).sin()
        rows = torch.tensor([[0, 5, 2], [3, 3, 1]])
        plain = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
        norm, seen = torch.linalg.vector_norm, set()

        def spread(index, like):
            is_spread = isinstance(like, DTensor)
            return distribute_tensor(index, mesh, [Replicate()] * 2) if is_spread else index

        operators = {
            "norm": lambda x: norm(x, dim=0),
            "3-norm": lambda x: norm(x, 3, dim=1),
            "largest": lambda x: norm(x, torch.inf, dim=0) + x.amin(0),
            "mean": lambda x: x.mean(1),
            "embedding": lambda x: torch.nn.functional.embedding(spread(rows, x), x),
            "gather": lambda x: x.gather(0, spread(torch.tensor([[5, 0, 2, 3] * 2]), x)),
            "flattened": lambda x: x.reshape(-1),
        }
        for (name, operator), source in by_turns(itertools.product(operators.items(), plain)):
            if name in ("embedding", "gather", "flattened") and source == (Shard(0), Shard(0)):
                continue  # torch's operator itself fails where two dimensions cut the rows
            given = distribute_tensor(x, mesh, source).requires_grad_()
            made = operator(given)
            seen |= {type(each).__name__ for each in made.placements}
            for target in ([Replicate(), Shard(0)], [Replicate()] * 2):
                y = redistribute(made, target)
                torch.testing.assert_close(y.full_tensor(), operator(x), msg=f"{name} of {source}")
        assert {"_NormPartial", "_MaskPartial", "Partial"} <= seen

    ranks(4).run(work, patience=100)


def test_a_shard_order_of_its_own(ranks):
    def work(_):
        mesh, x = DeviceMesh("cpu", [[0, 1], [2, 3]]), torch.arange(7.0)
        row, column = mesh.get_coordinate()
        spec = DTensorSpec(
            mesh,
            (Shard(0), Shard(0)),
            TensorMeta(x.shape, (1,), x.dtype),
            shard_order=(ShardOrderEntry(0, (1, 0)),),
        )
        given = DTensor(x.chunk(2)[column].chunk(2)[row], spec, requires_grad=False)
        assert redistribute(given, [Replicate()] * 2).to_local().equal(x)

    ranks(4).run(work)
