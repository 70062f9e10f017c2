"""The plans of `autoshard`: what it chooses, what it predicts, and its files."""

import ctypes
import gc
import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.errors import raises
from support.sharded import SLOW, assert_matches, whole
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import plait
from plait.sharding.graph import Rates
from plait.torch import ShardingPlan, autoshard

SAVED = Path(__file__).parents[1] / "formats" / "saved"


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


def test_every_strategy_matches_the_plain_module(ranks):
    def work(_):
        mesh, x = DeviceMesh("cpu", [1, 0]), torch.linspace(-2, 2, 48).view(6, 8).double()
        for first, second, rates in [
            ("column", "row", None),  # measuring them takes most of the time
            ("row", "column", SLOW),
            ("data-parallel", "gather-on-use", SLOW),
        ]:
            plan = autoshard(module := mlp(), x, mesh, rates=rates, pins={"0": first, "2": second})
            assert plan.layers == {"0": first, "2": second} and first in str(plan)
            assert_matches(module, plan.apply(module), x)

    ranks(2).run(work)


def test_a_transformer_with_tied_weights_and_an_unknown_operator(ranks):
    def work(_):
        torch.manual_seed(0)
        mesh, module = DeviceMesh("cpu", [0, 1]), Block().double()
        for tokens in (torch.randint(11, (1, 5)), torch.randint(11, (4, 5))):
            with pytest.raises(plait.UsageError, match="the smallest limit is") as refusal:
                autoshard(module, tokens, mesh, rates=SLOW, memory_limit=100)
            smallest = int(str(refusal.value).split()[-1].replace(",", ""))
            for limit in (None, smallest):
                plan = autoshard(module, tokens, mesh, rates=SLOW, memory_limit=limit)
                assert plan.unknown == {"sort": 1} and plan.peak_bytes <= (limit or 1e9)
                assert_matches(module, sharded := plan.apply(module), tokens)
                held = sum(p.to_local().nbytes for p in sharded.parameters())
                assert held <= plan.parameter_bytes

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
        assert sharded.eval()(x[:3] if dist.get_rank() == 0 else x[3:5]).count_nonzero() == 250
        with raises(plait.UsageError, "must be (3, 2), not (2, 3)"):
            sharded(x[: 2 + dist.get_rank()])
        return first.tolist()

    first, second = ranks(2).run(work)
    assert first == second


def test_shares_of_the_outputs_give_the_gradient_of_the_sum_of_the_losses(ranks):
    def work(_):
        mesh, module, x = DeviceMesh("cpu", [0, 1]), mlp(), torch.randn(5, 8).double()
        sharded = autoshard(module, x, mesh, inputs="S0", outputs="S0", rates=SLOW).apply(module)
        own = x.chunk(2)[dist.get_rank()].clone().requires_grad_()
        sharded(own).square().sum().backward()
        module(x.requires_grad_()).square().sum().backward()
        torch.testing.assert_close(own.grad, x.grad.chunk(2)[dist.get_rank()])
        torch.testing.assert_close(whole(sharded[0].weight.grad), module[0].weight.grad)

    ranks(2).run(work)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_plan(ranks, tmp_path, version):
    def work(_):
        mesh, module, x = DeviceMesh("cpu", [0, 1]), mlp(), torch.ones(6, 8).double()
        saved, path = SAVED / f"sharding-{version}.json", tmp_path / f"{dist.get_rank()}.json"
        ShardingPlan.load(saved).save(path)
        assert json.loads(path.read_text()) == json.loads(saved.read_text())
        plan = ShardingPlan.load(path)
        assert plan.layers == {"0": "column", "2": "row"} and "column" in str(plan)
        assert_matches(module, sharded := plan.apply(module, x, mesh), x[:5])
        assert sum(p.to_local().nbytes for p in sharded.parameters()) == plan.parameter_bytes
        with raises(plait.UsageError, "another module"):
            plan.apply(nn.Linear(8, 8), x, mesh)
        with raises(plait.UsageError, "for 2 ranks, not 2x1"):
            plan.apply(module, x, DeviceMesh("cpu", [[0], [1]]))

    ranks(2).run(work)


def test_mistakes(ranks):
    def work(_):
        mesh, module, x = DeviceMesh("cpu", [0, 1]), mlp(), torch.ones(6, 8).double()
        with raises(plait.UsageError, "gather-on-use"):
            autoshard(module, x, mesh, rates=SLOW, pins={"0": "sideways"})
        with raises(plait.MismatchError, "example inputs"):
            autoshard(module, x[: 2 + 2 * dist.get_rank()], mesh)
        with raises(plait.UsageError, "fails on the example inputs"):
            autoshard(module, x[:, :7], mesh)
        served = autoshard(module, x, mesh, training=False, rates=SLOW).apply(module)
        with raises(plait.MismatchError, "input [0]", "the same whole batch"):
            served(x + dist.get_rank())
        assert not served(x).requires_grad and torch.allclose(served(x), module(x))

    ranks(2).run(work)


def blocks(count, width):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(count)))


def test_three_dimensions(ranks):
    def work(_):
        torch.manual_seed(0)
        mesh = DeviceMesh("cpu", torch.arange(8).view(2, 2, 2))
        module, x = blocks(3, 8).double(), torch.randn(4, 8).double()
        plan = autoshard(module, x, mesh, rates=SLOW, pins={"*.0": "data-parallel,column,row"})
        assert plan.layers["1.0"] == "data-parallel,column,row"
        assert_matches(module, plan.apply(module), x)

    ranks(8).run(work, patience=100)


def test_the_link_between_hosts_carries_the_least(ranks, tmp_path):
    """At this batch tensor parallelism is the faster, but its exchanges cannot be hidden."""

    def work(_):
        rank, os.environ["PLAIT_TOPOLOGY"] = dist.get_rank(), "cluster:2x2@1"
        dist.destroy_process_group()
        dist.init_process_group("plait", f"file://{tmp_path}/store", rank=rank, world_size=4)
        with torch.device("meta"):
            module, x = blocks(16, 512), torch.empty(1792, 512)
        options = {"inputs": "S0", "outputs": "S0", "rates": Rates(1e11, 1e10)}
        by_host, across = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        plans = (autoshard(module, x, DeviceMesh("cpu", n), **options) for n in (by_host, across))
        return [plan.layers["1.0"] for plan in plans]

    assert ranks(4).run(work, patience=100)[0] == ["gather-on-use,column", "column,gather-on-use"]


@pytest.mark.resources
def test_the_peak_is_as_predicted_and_within_the_limit(ranks):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def step(module, optimizer, x):
        module(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def work(_):
        ctypes.CDLL(None).mallopt(-3, 64 << 10)  # M_MMAP_THRESHOLD: what is freed leaves at once
        mesh, x, rates = DeviceMesh("cpu", [0, 1]), torch.randn(1024, 512), Rates(1e11, 1e10)
        with torch.device("meta"):
            module = blocks(6, 512)
        pins = {"*": "data-parallel"}
        free = autoshard(module, x, mesh, rates=rates, pins=pins)
        tight = autoshard(module, x, mesh, rates=rates, memory_limit=free.peak_bytes * 7 // 10)
        assert tight.peak_bytes <= 0.7 * free.peak_bytes
        for plan, is_warm in [(tight, False), (tight, True), (free, True)]:
            gc.collect()
            before, sharded = resident("VmRSS"), plan.apply(module)
            step(sharded, optimizer := torch.optim.AdamW(sharded.parameters()), x)
            Path("/proc/self/clear_refs").write_text("5")
            step(sharded, optimizer, x)
            if is_warm:
                assert plan.peak_bytes == pytest.approx(resident("VmHWM") - before, rel=0.15)
            del sharded, optimizer

    ranks(2).run(work, patience=100)
