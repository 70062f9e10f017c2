"""For the tests of `autoshard`: plans drawn at random, and a comparison with the plain module."""

import json
import random

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.utils import _pytree as pytree

from plait.sharding.graph import Rates
from plait.torch import ShardingPlan, redistribute
from plait.torch.autosharding.moves import mesh_of
from plait.torch.autosharding.rules import PLANNED

# So slow a core that splitting pays even for small models.
SLOW = Rates(1e6, 1e7)
LABELS = ["replicated", "axis 0", "axis 0", "axis 1", "column", "row", "row-scattered"]


def randomly_sharded(module, mesh, seed, folder, **fields):
    """Whatever a plan says, the module must compute the same."""
    rng = random.Random(seed)

    def parameter(each):
        placements = ["R", *(f"S{axis}" for axis in range(each.ndim))]
        return {
            "shape": list(each.shape),
            "placements": ",".join(rng.choices(placements, k=mesh.ndim)),
            "uses": {name: rng.choices(LABELS, k=mesh.ndim) for name in PLANNED},
            "regathers": rng.random() < 0.5,
        }

    plan = {"format": "plait-sharding", "version": 2, "mesh": list(mesh.shape), "training": True}
    plan |= {"inputs": "R", "outputs": "R", "whole_inputs": [], "unknown": {}, "layers": {}}
    plan |= dict.fromkeys(["compute_seconds", "move_seconds", "parameter_bytes", "peak_bytes"], 0)
    plan["parameters"] = {name: parameter(each) for name, each in module.named_parameters()}
    (path := folder / f"{dist.get_rank()}.json").write_text(json.dumps(plan | fields))
    mesh_of(mesh).overlaps = bool(seed % 2)
    return ShardingPlan.load(path).apply(module, mesh=mesh)


def whole(tensor):
    return redistribute(tensor, [Replicate()] * tensor.device_mesh.ndim).to_local()


def weighted_sum(outputs):
    return sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs)


def assert_matches(module, sharded, *args, tolerance=1e-9, **kwargs):
    """In its outputs, and in the gradients of its parameters."""
    outputs = []
    for each in (module, sharded):
        each.zero_grad()
        leaves = pytree.tree_leaves(each(*args, **kwargs))
        tensors = [y for y in leaves if isinstance(y, torch.Tensor)]
        weighted_sum(tensors).backward()
        outputs.append([torch.tensor(y.tolist(), dtype=y.dtype) for y in tensors])
    torch.testing.assert_close(*outputs, atol=tolerance, rtol=tolerance)
    found = {n: None if p.grad is None else whole(p.grad) for n, p in sharded.named_parameters()}
    expected = {name: p.grad for name, p in module.named_parameters()}
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
