"""DDP's hooks, FSDP2, functional collectives and the compiler, where they need more than Gloo."""

import copy
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.errors import raises
from support.process import signal_after
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import plait


def model_and_batches():
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(dist.get_world_size(), 8, 64)


def gradients(model, batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("hook", ["python", "built-in"])
def test_half_precision_hooks(ranks, hook):
    def work(_):
        model, batches = model_and_batches()
        parallel = DistributedDataParallel(copy.deepcopy(model))
        if hook == "python":
            parallel.register_comm_hook(None, default_hooks.fp16_compress_hook)
        else:
            parallel._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        got = gradients(parallel, batches[dist.get_rank()])
        assert_close(got, gradients(model, batches), rtol=1e-2, atol=1e-5)
        assert all(gradient.equal(gradient.half().float()) for gradient in got)

    ranks(2).run(work)


def test_power_sgd_keeps_its_order_over_many_buckets(ranks):
    def work(_, jitter):
        model, batches = model_and_batches()
        delays = random.Random(dist.get_rank())
        for parameter in model.parameters():
            parameter.register_hook(lambda _: time.sleep(jitter * delays.random()))
        parallel = DistributedDataParallel(model, bucket_cap_mb=0.01)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for _ in range(8):
            got = gradients(parallel, batches[dist.get_rank()])
        assert len(state.error_dict) > 3
        return torch.cat([gradient.flatten() for gradient in got]).tolist()

    job = ranks(2)
    results = job.run(work, 0) + job.run(work, 0.003)
    assert all(result == results[0] for result in results)


def start_ddp(_):
    model, batches = model_and_batches()
    parallel = DistributedDataParallel(model)
    for _ in range(2):  # the second step rebuilds the buckets
        gradients(parallel, batches[0])
    dist.kept_for_test = parallel, batches[0]


def test_ddp_raises_when_a_rank_dies(ranks):
    def work(_):
        with raises(RuntimeError, "PeerError", "rank 1"):
            gradients(*dist.kept_for_test)

    job = ranks(2)
    job.run(start_ddp)
    job.start(work, ranks=[0])
    job.kill(1)
    job.results([0])


def test_ctrl_c_ends_ddps_wait(ranks):
    def work(_):
        signal_after(0.5, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            gradients(*dist.kept_for_test)

    job = ranks(2)
    job.run(start_ddp)
    job.run(work, ranks=[0])


def test_fsdp_with_its_own_divide_factor(ranks):
    def work(_):
        model, batches = model_and_batches()
        sharded = fully_shard(copy.deepcopy(model), mesh=init_device_mesh("cpu", (2,)))
        sharded.set_gradient_divide_factor(3.0)
        got = [g.full_tensor() for g in gradients(sharded, batches[dist.get_rank()])]
        assert_close(got, [g * 2 / 3 for g in gradients(model, batches)])

    ranks(2).run(work)


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_functional_operators_that_bypass_python(ranks, backend):
    def work(_):
        # By a string, or cloudpickle would try to send the module.
        ops, rank = vars(torch)["ops"]._c10d_functional, dist.get_rank()
        name, x = dist.new_group(backend=backend).group_name, torch.tensor([1.0, 2.0]) + 10 * rank
        joined = ops.all_gather_into_tensor_out(x, 2, name, out=torch.empty(4))
        part = ops.reduce_scatter_tensor_out(x, "sum", 2, name, out=torch.empty(1))
        assert ops.wait_tensor(joined).tolist() == [1, 2, 11, 12]
        assert ops.wait_tensor(part).tolist() == [12 + 2 * rank]
        swapped = ops.batch_p2p_ops(
            ["isend", "irecv"], [1 - rank] * 2, [0, 0], [x, torch.empty(2)], name
        )
        singly = [ops.isend(x, 1 - rank, 0, name), ops.irecv(torch.empty(2), 1 - rank, 0, name)]
        for results in (swapped, singly):
            assert [ops.wait_tensor(t) for t in results][1].equal(joined.chunk(2)[1 - rank])

    ranks(2).run(work)


def test_compiled_collectives(ranks):
    def step(x):
        dist.all_reduce(x := x * 2)
        dist.all_gather_into_tensor(joined := x.new_empty(4), x + dist.get_rank())
        return functional.reduce_scatter_tensor(joined, "avg", 0, dist.group.WORLD) + 1

    def work(_):
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        return compiled(torch.tensor([1.0, 2.0])).tolist()

    assert ranks(2).run(work) == [[5, 9], [6, 10]]


def test_a_checkpoint_is_saved_beside_training(ranks, tmp_path):
    def work(_):
        mesh, weight = init_device_mesh("cpu", (2,)), torch.arange(35.0).view(5, 7)
        state = {"weight": distribute_tensor(weight, mesh, [Shard(0)])}
        saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group())
        for _ in range(100):
            dist.all_reduce(torch.ones(100))
        saving.result()
        loaded = {"weight": distribute_tensor(weight * 0, mesh, [Shard(1)])}
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert loaded["weight"].full_tensor().equal(weight)
        assert plait.torch.group().stats()["calls"] > 100

    ranks(2).run(work)


def test_compiled_ddp_that_broadcasts_buffers(ranks):
    def work(_):
        torch.manual_seed(dist.get_rank())
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        for _ in range(3):
            compiled(torch.randn(8, 4)).pow(3).sum().backward()
        return model[0].weight.grad.tolist()

    first, second = ranks(2).run(work)
    assert first == second
