"""Plans that plait 0.1.0 saved name parameters as `torch.export` does."""

import json
from pathlib import Path

import torch
from support.sharded import assert_matches
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from plait.torch import ShardingPlan

SAVED = Path(__file__).parents[1] / "formats" / "saved"


def test_a_transformer_whose_self_attn_lost_its_prefix(ranks):
    def work(_):
        torch.manual_seed(0)
        module = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True).double()
        x, plan = (
            torch.randn(4, 6, 16).double(),
            ShardingPlan.load(SAVED / "sharding-1-transformer.json"),
        )
        assert_matches(module, sharded := plan.apply(module, x, DeviceMesh("cpu", [0, 1])), x)
        assert sum(p.to_local().nbytes for p in sharded.parameters()) == plan.parameter_bytes

    ranks(2).run(work)


def test_names_that_became_one_and_were_numbered(ranks, tmp_path):
    plan = json.loads((SAVED / "sharding-1.json").read_text())
    plan["layers"] = {"W": "column", "w": "row"}
    plan["choices"] = {"p_w_weight": "S0", "p_w_weight_1": "S1"}
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))

    def work(_):
        module = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "Ww"})
        sharded = ShardingPlan.load(path).apply(module, mesh=DeviceMesh("cpu", [0, 1]))
        assert [p.placements for p in sharded.parameters()] == [(Shard(0),), (Shard(1),)]

    ranks(2).run(work)
