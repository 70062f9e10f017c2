"""Runs Adasum's verified program on a process group that is not plait's, by its sends and receives.

NCCL buffers no send, so each run of sends goes in one batch with the receives that follow it.
"""

from __future__ import annotations

from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from plait.algorithms import adasum
from plait.errors import MismatchError, UsageError
from plait.schedule.steps import Action, Buffer, Peer, Program, Step
from plait.torch._adasum.arithmetic import Arithmetic, PlainTorch
from plait.utils.extras import require_extra

_ALIGNMENT = 16  # elements


@lru_cache(maxsize=64)
def _program(rank: int, size: int) -> Program:
    return adasum.program(adasum.definition("adasum", range(size)), rank)


def run(
    flat: Tensor,
    sizes: tuple[int, ...],
    group: dist.ProcessGroup,
    arithmetic: Arithmetic | None = None,
) -> None:
    if flat.is_cuda and group._get_backend(flat.device).name() == "gloo":
        raise UsageError('Gloo cannot send CUDA tensors; use the backend "nccl" or "plait"')
    if group.size() > 1:
        _compare(flat, sizes, group)
        _Runner(flat, sizes, group, arithmetic or _arithmetic_for(flat)).run()


def _arithmetic_for(tensor: Tensor) -> Arithmetic:
    if not tensor.is_cuda:
        return PlainTorch()
    require_extra("Adasum on a GPU", "triton", "cuda")
    from plait.torch._adasum.kernels import Triton

    return Triton()


def _compare(flat: Tensor, sizes: tuple[int, ...], group: dist.ProcessGroup) -> None:
    """Other backends compare nothing. This is the one place where the host waits for a GPU."""
    digest = hash((*sizes, flat.itemsize, flat.dtype == torch.bfloat16)) >> 1
    extremes = torch.tensor([digest, -digest], device=flat.device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum().item():
        raise MismatchError("the ranks gave Adasum tensors of different lengths or dtypes")


class _Runner:
    """A message is kept in a second buffer, at the place that its chunks have in `flat`."""

    def __init__(
        self, flat: Tensor, sizes: tuple[int, ...], group: dist.ProcessGroup, arithmetic: Arithmetic
    ) -> None:
        self._flat, self._sizes, self._group, self._arithmetic = flat, sizes, group, arithmetic
        self._program = _program(group.rank(), group.size())
        # Each call has its own: the one before may still be running on another stream.
        self._kept = torch.empty_like(flat)
        self._chunk = -(-len(flat) // (self._program.chunks * _ALIGNMENT)) * _ALIGNMENT
        self._products = self._settled = flat.new_zeros(len(sizes), 3, dtype=torch.float64)
        self._batch: list[dist.P2POp] = []
        self._arriving: list[tuple[Step, Tensor | None]] = []

    def run(self) -> None:
        for step in (step for [lane] in self._program.phases for step in lane):
            assert isinstance(step, Step)
            sources = [source for source in step.sources if isinstance(source, Peer)]
            if self._arriving and not sources:
                self._exchange()
            is_products = step.action >= Action.SHARE
            for peer in step.to:
                self._post(dist.isend, peer, [self._products] if is_products else self._views(step))
            for peer in sources:
                theirs = torch.empty_like(self._products) if is_products else None
                self._post(dist.irecv, peer, self._views(step) if theirs is None else [theirs])
                self._arriving.append((step, theirs))
            if not sources and not step.to:
                self._exchange()
                self._compute(step, None)
        self._exchange()

    def _spans(self, step: Step) -> list[range]:
        ends = (
            (run.first * self._chunk, (run.first + run.length) * self._chunk) for run in step.like
        )
        return [span for start, stop in ends if (span := range(start, min(stop, len(self._flat))))]

    def _views(self, step: Step) -> list[Tensor]:
        buffer = self._kept if step.action == Action.MEASURE else self._flat
        return [buffer[span.start : span.stop] for span in self._spans(step)]

    def _post(self, call: object, peer: Peer, tensors: list[Tensor]) -> None:
        assert callable(call)
        self._batch += (
            dist.P2POp(call, t, group=self._group, group_peer=peer.rank) for t in tensors
        )

    def _exchange(self) -> None:
        for work in dist.batch_isend_irecv(self._batch) if self._batch else ():
            work.wait()  # with NCCL, only the stream waits
        for step, theirs in self._arriving:
            self._compute(step, theirs)
        self._batch, self._arriving = [], []

    def _compute(self, step: Step, theirs: Tensor | None) -> None:
        if step.action == Action.SHARE and theirs is not None:
            self._products = self._products + theirs
        elif step.action == Action.SETTLE:
            self._settled = self._products if theirs is None else theirs
            self._products = torch.zeros_like(self._products)
        elif step.action != Action.REDUCE:
            a, b = (
                self._kept
                if isinstance(each, Peer) or each[0].buffer == Buffer.SCRATCH
                else self._flat
                for each in step.sources
            )
            for span in self._spans(step):
                if step.action == Action.MEASURE:
                    self._arithmetic.measure(a, b, self._sizes, span, self._products)
                else:
                    self._arithmetic.blend(a, b, self._sizes, span, self._settled, self._flat)
