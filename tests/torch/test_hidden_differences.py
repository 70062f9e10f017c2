"""What differs between ranks or between calls must not end in a wrong result."""

import numpy as np
import torch
import torch.distributed as dist
from support.adasum import assert_close, tree
from support.errors import raises
from support.sharded import randomly_sharded
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import plait
from plait.torch import adasum
from plait.torch._adasum import foreign
from plait.torch._adasum.arithmetic import PlainTorch


def drawn(seed):
    return torch.randn(64, generator=torch.Generator().manual_seed(seed)).double() + 1


def test_adasum_on_gloo_compares_lengths_in_every_call(ranks):
    def work(_):
        layouts = [(16, 48), (48, 16), (32, 32)]
        for sizes in layouts[:2]:
            adasum(drawn(0).split(sizes))
        # Both ranks have met their layout before; and then only one has.
        for sizes in layouts[dist.get_rank()], layouts[2 * dist.get_rank()]:
            with raises(plait.MismatchError, "different lengths"):
                adasum(drawn(0).split(sizes))

    ranks(2, "gloo").run(work)


def test_adasum_calls_that_overlap_on_gloo_share_no_memory(ranks):
    """As those of two CUDA streams do: one runs between the other's two steps."""

    def work(_):
        rank, group = dist.get_rank(), dist.group.WORLD
        outer, inner = drawn(rank), drawn(2 + rank)

        class Overtaken(PlainTorch):
            def blend(self, *arguments):
                adasum(inner)
                super().blend(*arguments)

        foreign.run(outer, (64,), group, Overtaken())
        for actual, seeds in (outer, (0, 1)), (inner, (2, 3)):
            assert_close(actual.numpy(), tree([drawn(seed).numpy() for seed in seeds]), "float64")

    ranks(2, "gloo").run(work)


class Scaled(nn.Linear):
    def forward(self, x, scale, _note=None):
        return super().forward(x) * float(np.sum(scale))


def test_a_sharded_module_compares_inputs_that_are_no_tensors(ranks, tmp_path):
    def work(_):
        torch.manual_seed(0)
        module, x, rank = Scaled(4, 4), torch.ones(2, 4), dist.get_rank()
        sharded = randomly_sharded(module, DeviceMesh("cpu", [0, 1]), 0, tmp_path)
        for scale in rank, rank / 2, np.float32(rank), np.full(2, rank), [1, rank]:
            with raises(plait.MismatchError, "input [1]"):
                sharded(x, scale)
        for note in [None, "some"][rank], f"rank {rank}":
            with raises(plait.MismatchError, "input [2]"):
                sharded(x, 1, note)
        for note in float("nan"), object(), np.array([object()]), np.arange(6).reshape(2, 3).T:
            torch.testing.assert_close(sharded(x, 2, note), module(x, 2))

    ranks(2).run(work)
