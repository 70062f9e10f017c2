"""AdasumOptimizer on models that something else makes data-parallel."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from support.cases import by_turns
from support.errors import raises
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import plait
from plait.torch import AdasumOptimizer


def zeros():
    model = nn.Linear(dist.get_world_size(), 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def adasum_sgd(model):
    return AdasumOptimizer(torch.optim.SGD(model.parameters(), 1.0))


def backward(model):
    """The ranks' gradients are orthogonal, so Adasum adds them."""
    model(torch.eye(dist.get_world_size(), requires_grad=True)[dist.get_rank()]).sum().backward()


def hooked(hook, **options):
    def wrap(model):
        wrapped = DistributedDataParallel(model, **options)
        wrapped.register_comm_hook(None, hook)
        return wrapped

    return wrap


def averaged_by_hand(model):
    model.weight.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(2)))
    return model


def recomputed(model):
    wrapped = DistributedDataParallel(model)
    return lambda x: checkpoint(wrapped, x, use_reentrant=True)


AVERAGING = [
    DistributedDataParallel,
    lambda model: DistributedDataParallel(model, static_graph=True),
    lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    lambda model: torch.compile(DistributedDataParallel(model), backend="aot_eager"),
    hooked(default_hooks.fp16_compress_hook),
    hooked(plait.torch.adasum_hook, gradient_as_bucket_view=True),
    replicate,
    averaged_by_hand,
    recomputed,
]


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_averaged_gradients_are_refused(ranks, backend):
    ways = by_turns([(False, False), (False, True), (True, True), (True, False)], backend == "gloo")

    def work(_):
        for wrap, (wraps_first, in_closure) in itertools.product(AVERAGING, ways):
            model = zeros()
            wrapped = wrap(model) if wraps_first else None
            optimizer = adasum_sgd(model)
            wrapped = wrapped if wraps_first else wrap(model)
            with raises(plait.UsageError, "plain average", "no_sync"):
                if in_closure:
                    optimizer.step(lambda wrapped=wrapped: backward(wrapped))
                else:
                    backward(wrapped)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
            assert not model.weight.any()

    ranks(2, backend).run(work)


def test_ddp_under_compiled_autograd_is_refused(ranks):
    def work(_):
        from torch._dynamo import compiled_autograd, config

        with config.patch(optimize_ddp="python_reducer"):
            wrapped = DistributedDataParallel(model := zeros())
            optimizer = adasum_sgd(model)
            with compiled_autograd._enable(torch.compile(backend="eager")):
                backward(wrapped)
        with raises(plait.UsageError, "plain average"):
            optimizer.step()

    ranks(2).run(work)


def test_a_late_wrapper_and_a_thawed_parameter_are_noticed(ranks):
    def work(_):
        optimizer = adasum_sgd(model := zeros().requires_grad_(False))
        optimizer.step()
        backward(wrapped := DistributedDataParallel(model.requires_grad_(True)))
        with raises(plait.UsageError, "plain average"):
            optimizer.step()
        del optimizer
        gc.collect()
        assert not wrapped.module.weight._post_accumulate_grad_hooks

    ranks(2).run(work)


def test_gradients_that_stay_apart_give_adasum(ranks):
    def work(_):
        def weight_after(run):
            optimizer = adasum_sgd(model := zeros())
            run(model)
            optimizer.step()
            return model.weight.flatten().tolist()

        def unsynchronized(model):
            wrapped = DistributedDataParallel(model)
            with wrapped.no_sync():
                backward(wrapped)

        def saturated(model):
            model(torch.full((4,), 2.0 + dist.get_rank())).backward()
            nn.utils.clip_grad_value_(model.parameters(), 1)

        def in_pairs(model):
            backward(_wrapped := DistributedDataParallel(model, process_group=pair))

        def with_noop_hook(model):
            backward(_wrapped := hooked(debugging_hooks.noop_hook)(model))

        pair, _ = dist.new_subgroups(2)
        for run in (unsynchronized, with_noop_hook, saturated):
            assert weight_after(run) == [-1] * 4
        assert weight_after(in_pairs) == [-0.5] * 4

    ranks(4).run(work)


def test_sharded_models_are_refused(ranks):
    def work(_):
        def flattened(model):
            options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

        for wrap in (flattened, lambda m: fully_shard(m, mesh=init_device_mesh("cpu", (2,)))):
            optimizer = adasum_sgd(model := zeros())
            wrapped = wrap(model)
            with raises(plait.UsageError, "FSDP"):
                adasum_sgd(wrapped)
            optimizer.param_groups[0]["params"] = list(wrapped.parameters())  # as accelerate does
            with raises(plait.UsageError, "FSDP"):
                optimizer.step()
        optimizer = adasum_sgd(model := zeros())
        backward(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
        with raises(plait.UsageError, "FSDP has put"):
            optimizer.step()
        with raises(plait.UsageError, "ZeroRedundancyOptimizer"):
            AdasumOptimizer(ZeroRedundancyOptimizer(zeros().parameters(), torch.optim.SGD, lr=1))

    ranks(2).run(work)
