"""Adasum's optimizer, hook and kernels."""

import copy
import io
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.adasum import assert_close, tree
from support.commands import run_python
from support.errors import raises
from torch import nn

import plait
from plait.torch import AdasumOptimizer, AdasumState, adasum, adasum_hook

BACKENDS = ["plait", "gloo"]
SAVED = Path(__file__).parents[1] / "formats" / "saved" / "adasum-optimizer-1.pt"


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double()


def loss_of(net, rank, step):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * rank + step))
    return (net(x.to(next(net.parameters()).dtype)) - 1).square().mean()


def flat(net):
    return torch.cat([parameter.detach().flatten() for parameter in net.parameters()])


def backward(net, rank, step, scaler=None):
    """Two passes, whose gradients accumulate."""
    for turn in range(2):
        loss = loss_of(net, rank, 2 * step + turn)
        (scaler.scale(loss) if scaler else loss).backward()


def train(net, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        backward(net, dist.get_rank(), step)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        if scheduler:
            scheduler.step()


def one_process(size, steps):
    nets = [model() for _ in range(size)]
    optimizers = [torch.optim.Adam(net.parameters(), 0.1) for net in nets]
    for step in range(steps):
        old = copy.deepcopy(nets[0])
        for rank, (net, optimizer) in enumerate(zip(nets, optimizers, strict=True)):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.1 * 0.5**step
            backward(net, rank, step)
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        for start, *ends in zip(old.parameters(), *(net.parameters() for net in nets), strict=True):
            new = start.data + torch.tensor(tree([(end - start).detach().numpy() for end in ends]))
            for end in ends:
                end.data.copy_(new)
    return flat(nets[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensors_on_any_backend_and_subgroup(ranks, backend):
    def work(_):
        def inputs(rank, dtype):
            generator = torch.Generator().manual_seed(rank)
            return [(torch.randn(n, generator=generator) + 1).to(dtype) for n in (3, 0, 700, 1)]

        for members in ([0, 1, 2, 3, 4], [1, 2, 4], [0, 3], [2]):
            group = dist.new_group(members)
            for dtype in ("float16", "bfloat16", "float32", "float64") * (
                dist.get_rank() in members
            ):
                adasum(own := inputs(dist.get_rank(), getattr(torch, dtype)), group)
                every = [inputs(rank, getattr(torch, dtype)) for rank in members]
                for actual, *parts in zip(own, *every, strict=True):
                    assert_close(
                        actual.double().numpy(), tree([p.double().numpy() for p in parts]), dtype
                    )
        with raises(plait.UsageError, "torch.int64"):
            adasum(torch.arange(3))
        with pytest.raises(plait.MismatchError):
            adasum(torch.ones(3 + dist.get_rank()))

    import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)

    ranks(5, backend).run(work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_optimizer_matches_one_process_and_resumes_exactly(ranks, backend):
    def work(_):
        def start(seed):
            net = model(seed)
            unused, frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), False)
            optimizer = AdasumOptimizer(torch.optim.Adam([*net.parameters(), unused, frozen], 0.1))
            return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        first = start(dist.get_rank())
        train(*first[:2], range(2), first[2])
        torch.save([each.state_dict() for each in first], file := io.BytesIO())
        train(*first[:2], range(2, 4), first[2])
        second = start(7)
        for each, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
            each.load_state_dict(state)
        train(*second[:2], range(2, 4), second[2])
        assert torch.equal(flat(first[0]), flat(second[0]))
        assert first[1].param_groups[0]["params"][-2].tolist() == [1, 1]
        return flat(first[0]).tolist()

    results = ranks(3, backend).run(work)
    assert (
        results[0]
        == results[1]
        == results[2]
        == pytest.approx(one_process(3, 4).tolist(), abs=1e-12)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_loss_scaling_and_half_precision(ranks, backend):
    def work(_):
        def run(scaler, unscales=False, overflows=False, **options):
            net = model().float()
            optimizer = AdasumOptimizer(torch.optim.SGD(net.parameters(), 0.1, 0.9), **options)
            for step in [0, *[1] * overflows, 1]:
                optimizer.zero_grad()
                backward(net, dist.get_rank(), step, scaler)
                if step and overflows and dist.get_rank() == 1:
                    net[0].bias.grad[0] = torch.inf
                overflows &= not step
                if unscales:
                    scaler.unscale_(optimizer.optimizer if unscales == "inner" else optimizer)
                scaler.step(optimizer)
                scaler.update()
            return flat(net)

        plain = run(torch.amp.GradScaler("cpu", enabled=False))
        for unscales, overflows in itertools.product([False, "outer", "inner"], [False, True]):
            assert torch.equal(run(torch.amp.GradScaler("cpu", 1024), unscales, overflows), plain)
        half = run(torch.amp.GradScaler("cpu", enabled=False), transfer_dtype=torch.float16)
        assert not torch.equal(half, plain) and torch.allclose(half, plain, atol=1e-3)

        net, scaler = model().float(), torch.amp.GradScaler("cpu")
        optimizer = AdasumOptimizer(torch.optim.SGD(net.parameters(), 0.1))
        backward(net, 0, 0, scaler)
        scaler.unscale_(optimizer)
        scaler.unscale_(optimizer.optimizer)
        with raises(plait.UsageError, "unscaled twice"):
            scaler.step(optimizer)

    ranks(2, backend).run(work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_hook_weighs_each_parameter(ranks, backend):
    def work(_):
        for state, tolerance in [(None, 1e-12), (AdasumState(transfer_dtype=torch.float16), 5e-3)]:
            ddp = nn.parallel.DistributedDataParallel(model())
            ddp.register_comm_hook(state, adasum_hook)
            for step in range(2):  # DDP reorders its bucket after the first
                nets = [model() for _ in range(3)]
                ddp.zero_grad()
                for net, rank in [*zip(nets, range(3), strict=True), (ddp, dist.get_rank())]:
                    loss_of(net, rank, step).backward()
                for own, *every in zip(
                    ddp.parameters(), *(n.parameters() for n in nets), strict=True
                ):
                    expected = torch.tensor(tree([parameter.grad.numpy() for parameter in every]))
                    assert torch.allclose(own.grad, expected, atol=tolerance, rtol=0)

    ranks(3, backend).run(work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_entries_that_are_not_finite_stay_and_spoil_nothing(ranks, backend):
    def work(_):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            for decay in (0, 2**-60):
                fixed = [-torch.inf, torch.inf, torch.nan]
                bias = nn.Parameter(torch.tensor([1, 1, *fixed], dtype=dtype))
                bias.grad = torch.eye(5, dtype=dtype)[dist.get_rank()]
                AdasumOptimizer(torch.optim.SGD([bias], 0.5, weight_decay=decay)).step()
                expected = torch.tensor([0.5, 0.5, *fixed], dtype=dtype)
                torch.testing.assert_close(bias.data, expected, equal_nan=True)

    ranks(2, backend).run(work)


def test_saved_state_and_mistakes(ranks):
    def work(_):
        optimizer = AdasumOptimizer(torch.optim.Adam(model().parameters()))
        optimizer.load_state_dict(saved := torch.load(SAVED))
        assert optimizer.param_groups[0]["lr"] == 0.1 and len(optimizer.state) == 4
        with raises(plait.UsageError, "version 3"):
            optimizer.load_state_dict(saved | {"plait_adasum": {"version": 3}})
        with raises(plait.UsageError, "plait's"):
            AdasumOptimizer(optimizer.optimizer, op="avg_adasum")
        with raises(plait.UsageError, "unknown op"):
            AdasumOptimizer(optimizer.optimizer, op="sum")

    ranks(1, "gloo").run(work)


@pytest.mark.processes
@pytest.mark.parametrize(("task", "interpret"), [("interpret", "1"), ("compile", "0")])
def test_the_gpu_kernels(task, interpret, tmp_path):
    script = Path(__file__).with_name("triton_kernels.py")
    finished = run_python(
        script, task, patience=110, TRITON_INTERPRET=interpret, TRITON_CACHE_DIR=str(tmp_path)
    )
    assert (finished.returncode, finished.stdout) == (0, "passed\n"), finished.stderr
