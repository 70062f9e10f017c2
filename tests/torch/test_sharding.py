"""`redistribute` and `autoshard`."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import plait
from plait.sharding.graph import Rates
from plait.torch import ShardingPlan, autoshard, redistribute

SAVED = Path(__file__).parents[1] / "formats" / "saved" / "sharding-1.json"
# So slow a core that splitting pays even for these small models.
SLOW = Rates(1e6, 1e7)


def test_redistribute_matches_dtensors_forward_and_backward(ranks):
    def work(_):
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
        whole = torch.arange(35.0).view(5, 7)
        plain = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
        for source, target in itertools.product([*plain[1::2], (Partial(), Shard(1))], plain[::2]):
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


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)).double()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.qkv, self.out, self.head = (
            nn.Linear(16, 48),
            nn.Linear(16, 16),
            nn.Linear(16, 11, False),
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = (
            t.unflatten(-1, (4, 4)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return {"scores": self.head(torch.relu_(x)), "ranking": x.sort(-1).values.mean((1, 2))}


def assert_matches(module, sharded, *args, tolerance=1e-10, **kwargs):
    outputs = []
    for each in (module, sharded):
        each.zero_grad()
        outputs.append(torch.utils._pytree.tree_leaves(each(*args, **kwargs)))
        sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs[-1]).backward()
    torch.testing.assert_close(*outputs, atol=tolerance, rtol=tolerance)
    gradients = {
        name: redistribute(p.grad, [Replicate()]).to_local()
        for name, p in sharded.named_parameters()
    }
    expected = {name: p.grad for name, p in module.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=tolerance, rtol=tolerance)


def test_every_strategy_matches_the_plain_module(ranks):
    def work(_):
        mesh, x = DeviceMesh("cpu", [1, 0]), torch.linspace(-2, 2, 48).view(6, 8).double()
        for first, second in [
            ("column", "row"),
            ("row", "column"),
            ("data-parallel", "gather-on-use"),
        ]:
            plan = autoshard(module := mlp(), x, mesh, pins={"0": first, "2": second})
            assert plan.layers == {"0": first, "2": second} and first in str(plan)
            assert_matches(module, plan.apply(module), x)

    ranks(2).run(work)


def test_a_transformer_with_tied_weights_and_an_unknown_operator(ranks):
    def work(_):
        torch.manual_seed(0)
        mesh, module = DeviceMesh("cpu", [0, 1]), Block().double()
        for batch, limit in [(1, None), (4, None), (4, 5300)]:
            tokens = torch.randint(11, (batch, 5))
            plan = autoshard(module, tokens, mesh, rates=SLOW, memory_limit=limit)
            assert plan.unknown == {"sort": 1} and plan.parameter_bytes <= (limit or 1e9)
            assert_matches(module, sharded := plan.apply(module), tokens)
            assert sum(p.to_local().nbytes for p in sharded.parameters()) <= plan.parameter_bytes
        with raises(plait.UsageError, "the smallest limit is"):
            autoshard(module, tokens, mesh, memory_limit=100)

    ranks(2).run(work)


def test_the_choice_follows_the_batch(ranks):
    def work(_):
        with torch.device("meta"):
            module = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
        mesh, options = (
            DeviceMesh("cpu", [0, 1]),
            {"inputs": "S0", "outputs": "S0", "rates": Rates(5e10, 1e10)},
        )
        few, many = (
            autoshard(module, torch.empty(n, 1024, device="meta"), mesh, **options)
            for n in (16, 1 << 16)
        )
        assert few.layers == {"0": "column", "2": "row"}
        assert set(many.layers.values()) <= {"data-parallel", "gather-on-use"}

    ranks(2).run(work)


def test_dropout_buffers_and_split_batches(ranks):
    def work(_):
        torch.manual_seed(dist.get_rank())
        mesh = DeviceMesh("cpu", [0, 1])
        module = nn.Sequential(nn.Linear(4, 50), nn.BatchNorm1d(50), nn.Dropout(0.5))
        x = torch.arange(24.0).view(6, 4).sin()
        sharded = autoshard(module, x, mesh, inputs="S0").apply(module)
        first, second = (sharded(x.chunk(2)[dist.get_rank()]) for _ in range(2))
        assert (
            not torch.equal(first == 0, second == 0)
            and sharded.get_buffer("1.num_batches_tracked") == 2
        )
        with raises(plait.UsageError, "training mode"):
            sharded.eval()(x[:3])
        return first.tolist()

    first, second = ranks(2).run(work)
    assert first == second


def test_a_saved_plan_and_mistakes(ranks, tmp_path):
    def work(_):
        mesh, module, x = DeviceMesh("cpu", [0, 1]), mlp(), torch.ones(6, 8).double()
        ShardingPlan.load(SAVED).save(path := tmp_path / f"{dist.get_rank()}.json")
        plan = ShardingPlan.load(path)
        assert plan.layers == {"0": "column", "2": "row"}
        assert_matches(module, sharded := plan.apply(module, x, mesh), x)
        with raises(plait.UsageError, "(6, 8)"):
            sharded(x[:4])
        with raises(plait.UsageError, "requires a gradient"):
            sharded(x.clone().requires_grad_())
        with raises(plait.UsageError, "other shapes"):
            plan.apply(module, x[:4], mesh)
        with raises(plait.UsageError, "gather-on-use"):
            autoshard(module, x, mesh, pins={"0": "sideways"})
        with raises(plait.MismatchError, "example inputs"):
            autoshard(module, x[: 2 + 2 * dist.get_rank()], mesh)
        served = autoshard(module, x, mesh, training=False, rates=SLOW).apply(module)(x)
        assert not served.requires_grad and torch.allclose(served, module(x))

    ranks(2).run(work)


@pytest.mark.resources
def test_a_public_model(ranks):
    from transformers import AutoModel, DistilBertModel  # noqa: F401  # once, for forked ranks

    def work(_):
        module = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
        inputs = {
            "input_ids": torch.arange(2000, 2016).view(2, 8),
            "attention_mask": torch.ones(2, 8).long(),
        }
        inputs["attention_mask"][1, 5:] = 0
        plan = autoshard(module, inputs, DeviceMesh("cpu", [0, 1]))
        assert {"column", "row"} <= set(plan.layers.values())
        assert_matches(module, plan.apply(module), tolerance=2e-3, **inputs)

    ranks(2).run(work, patience=110)
