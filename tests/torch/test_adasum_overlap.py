"""AdasumOptimizer's buckets: stepped in parts, exchanged meanwhile, and kept in one copy."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.adasum import tree
from support.errors import raises
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plait
from plait.torch import AdasumOptimizer, AdasumState
from plait.torch._adasum import buckets, overlap

BACKENDS = ["plait", "gloo"]


def shrink():
    """In a rank, so that small parameters make several buckets and pieces."""
    buckets._BUCKET_BYTES, buckets._CPU_PIECE = 100, 8


def parameters(dtype=torch.float64):
    torch.manual_seed(0)
    values = [torch.randn(5, 3), torch.randn(20, 2).T, torch.randn(1, 2), torch.randn(3, 9)]
    return [nn.Parameter(value.to(dtype)) for value in values]


def closure_for(own, rank):
    def closure():
        for parameter in own:
            parameter.grad = None
        loss = sum(((p - rank) * (1 + p.detach().cos() * rank)).square().sum() for p in own)
        loss.backward()
        return loss

    return closure


def in_two_groups(kind, own):
    if kind is torch.optim.LBFGS:
        own[1].data = own[1].data.contiguous()
        return kind(own, max_iter=3)
    return kind([{"params": own[::2]}, {"params": own[1::2], "lr": 0.03}], lr=0.01)


class Normalized(torch.optim.SGD):
    """Its step of one parameter depends on all."""

    def step(self, closure):
        closure()
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1)
        super().step()


def by_hand(kind, steps, transfer_dtype=None, dtype=torch.float64):
    every = [parameters(dtype) for _ in range(2)]
    optimizers = [in_two_groups(kind, own) for own in every]
    for _ in range(steps):
        old = [parameter.detach().clone() for parameter in every[0]]
        for rank in range(2):
            optimizers[rank].step(closure_for(every[rank], rank))
        for start, *ends in zip(old, *every, strict=True):
            deltas = [(end.data - start).to(transfer_dtype or dtype).double() for end in ends]
            new = start + torch.tensor(tree(deltas)).to(transfer_dtype or dtype)
            for end in ends:
                end.data.copy_(new)
    return every[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_optimizer_steps_as_it_would_whole(ranks, backend):
    def work(_):
        shrink()
        dense = [kind for kind in overlap._PER_PARAMETER if kind is not torch.optim.SparseAdam]
        cases = [(kind, None, torch.float64) for kind in [*dense, torch.optim.LBFGS, Normalized]]
        cases += [(torch.optim.SGD, torch.float16, torch.float64)]
        cases += [(torch.optim.SGD, torch.float64, torch.float32)]
        for kind, sent, dtype in cases if backend == "plait" else cases[-3:]:
            own = parameters(dtype)
            optimizer = AdasumOptimizer(in_two_groups(kind, own), transfer_dtype=sent)
            for _ in range(2):
                optimizer.step(closure_for(own, dist.get_rank()))
            assert len(optimizer._buckets) > 1
            close = {"atol": 1e-3, "rtol": 0} if sent == torch.float16 else {}
            torch.testing.assert_close(own, by_hand(kind, 2, sent, dtype), **close)

    ranks(2, backend).run(work)


def test_a_bucket_leaves_before_the_next_is_stepped_unless_someone_watches(ranks):
    def work(_):
        shrink()
        started, start = [], AdasumState.start

        def noting(state, *args, **options):
            started.append((len(inner.state), options))
            return start(state, *args, **options)

        def stepped_at_each_start():
            started.clear()
            inner.state.clear()
            closure_for(own, dist.get_rank())()
            optimizer.step()
            assert all(options == {"detach": True} for _, options in started)
            return [count for count, _ in started]

        AdasumState.start = noting
        optimizer = AdasumOptimizer(inner := torch.optim.Adam(own := parameters()))
        torch.optim.lr_scheduler.StepLR(inner, 1)
        assert stepped_at_each_start() == [1, 2, 4]
        calls = []
        for register in (
            optimizer.register_step_pre_hook,
            inner.register_step_post_hook,
            register_optimizer_step_post_hook,
        ):
            with register(lambda *_: calls.append(len(inner.param_groups[0]["params"]))):
                assert stepped_at_each_start() == [4, 4, 4]
        assert calls == [4, 4, 4]
        inner.step = lambda step=inner.step: step()
        assert stepped_at_each_start() == [4, 4, 4]

    ranks(2).run(work)


class FailingAt(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if str(function) in ("aten.copy_.default", "aten.add_.Tensor"):
            self.left -= 1
            if self.left == -1:
                raise MemoryError
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_error_anywhere_leaves_the_parameters_alone(ranks, backend):
    def work(_):
        shrink()
        own = parameters()
        optimizer = AdasumOptimizer(torch.optim.SGD(own, 0.1), transfer_dtype=torch.float32)
        closure_for(own, dist.get_rank())()
        for count in itertools.count():
            try:
                with FailingAt(count):
                    optimizer.step()
                break
            except MemoryError:
                assert all(map(torch.equal, own, parameters()))
                assert len(optimizer.param_groups[0]["params"]) == 4
        assert count > 20 and not any(map(torch.equal, own, parameters()))

        before = [parameter.detach().clone() for parameter in own]
        optimizer._buckets[-1].sizes = [1, 28] if dist.get_rank() else [3, 26]
        with pytest.raises(plait.MismatchError):
            optimizer.step()
        assert all(map(torch.equal, own, before))

    ranks(2, backend).run(work)


def test_a_frozen_parameter_with_a_gradient_stays_equal(ranks):
    def work(_):
        frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        optimizer = AdasumOptimizer(torch.optim.SGD([frozen], 1.0))
        frozen.grad = torch.ones(2) if dist.get_rank() else None
        optimizer.step()
        assert frozen.tolist() == [-1, -1]

    ranks(2).run(work)


def test_a_closure_may_thaw_a_parameter(ranks):
    def work(_):
        def closure():
            own[1].requires_grad_(True)[dist.get_rank()].backward()

        own = [
            nn.Parameter(torch.zeros(2), requires_grad=is_trained) for is_trained in (True, False)
        ]
        AdasumOptimizer(torch.optim.SGD(own, 1.0)).step(closure)
        assert own[1].tolist() == [-1, -1]
        own[1].requires_grad_(False).grad = None
        with raises(plait.UsageError, "before step"):
            AdasumOptimizer(Normalized(own, 1.0)).step(closure)

    ranks(2).run(work)


class PeakBytes(TorchDispatchMode):
    """Of the storages that operators make within it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(values):
            tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
            return {StorageWeakRef(s := t.untyped_storage()): s.nbytes() for t in tensors}

        result, given = function(*args, **kwargs or {}), storages([args, kwargs])
        self.live = {ref: nbytes for ref, nbytes in self.live.items() if not ref.expired()}
        self.live |= {ref: nbytes for ref, nbytes in storages(result).items() if ref not in given}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_it_keeps_one_copy_of_the_parameters(ranks):
    def work(_):
        own = [nn.Parameter(torch.zeros(n, 1 << 18)) for n in (12, 4)]
        for parameter in own:
            parameter.grad = torch.ones_like(parameter)
        nbytes = sum(parameter.nbytes for parameter in own)
        for is_whole, sent in [(False, None), (True, None), (False, torch.bfloat16)]:
            with PeakBytes() as counted:
                optimizer = AdasumOptimizer(torch.optim.SGD(own, 1.0), transfer_dtype=sent)
                if is_whole:
                    optimizer.register_step_post_hook(lambda *_: None)
                optimizer.step()
            assert nbytes <= counted.peak <= nbytes + (2 << 20)
        assert own[0][0, 0] == -3

    ranks(2).run(work)
