"""Brings parameters to the split that an operator needs, and their gradients back.

Where it pays, both happen while the ranks compute: a gather starts some layers ahead of its use,
and in backward the gradient's sum is awaited at that same place.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from plait.errors import UsageError
from plait.torch.autosharding.moves import Mesh, Mover, refuse_second_derivative
from plait.torch.autosharding.parts import Part
from plait.torch.autosharding.proxies import Interpreter
from plait.torch.autosharding.splits import Need, Split, is_exchange

_SHARE_AHEAD = 1 / 16

Pending = Callable[[], Tensor]
"""Waits for a move, and returns its result."""


def bytes_ahead(parameter_bytes: Iterable[int]) -> float:
    """Gathers are started until so many bytes of whole parameters lie between them and the use."""
    return sum(parameter_bytes) * _SHARE_AHEAD


class Weight(Part):
    parameter: DTensor

    @classmethod
    def of(cls, interpreter: Interpreter, mesh: Mesh, parameter: DTensor, name: str) -> Weight:
        placements, shape = parameter.placements, tuple(parameter.shape)
        if parameter.device_mesh != mesh.device_mesh or not all(
            each.is_replicate() or type(each) is Shard for each in placements
        ):
            raise UsageError(f"{name or 'a DTensor'} is not sharded or replicated over the mesh")
        cuts = mesh.grid.sharded(shape, (getattr(each, "dim", None) for each in placements))
        weight = cls(interpreter, shape, parameter._local_tensor.detach(), name or None, cuts)
        weight.parameter = parameter
        return weight

    requires_grad: Any = property(lambda self: self.parameter.requires_grad)


class Use(NamedTuple):
    name: str
    """Empty for a DTensor that is not in the plan."""
    need: Need
    gradient_is_spare: bool
    """Whether the operator makes a new tensor for it, which can be summed in place."""


class Transfer:
    """Of one parameter, for one need."""

    def __init__(self, mesh: Mesh, weight: Weight, use: Use) -> None:
        self._mesh, self._use, self._parameter = mesh, use, weight.parameter
        self._stored, self._shape, self._cuts = weight.local, weight.whole_shape, weight.cuts
        self._gathered: Pending | None = None
        self._summed: Pending | None = None
        self._has_gradient = weight.requires_grad and torch.is_grad_enabled()
        self._input: Tensor = self._parameter
        self.previous: Transfer | None = None
        """The one that backward gathers again after this."""

    def _start(self, task: Callable[[Mover], Tensor], source: Split, target: Split) -> Pending:
        if self._mesh.overlaps and is_exchange(self._mesh.grid, source, target):
            return self._mesh.start(task).result
        return functools.partial(task, self._mesh.mover)

    def start_ahead(self) -> None:
        self.start_gather()
        if self._has_gradient and self._use.need.gradient != self._cuts:
            self._input = _Ahead.apply(self._parameter, self)  # type: ignore[no-untyped-call]

    def start_gather(self) -> None:
        stored, shape, splits = self._stored, self._shape, (self._cuts, self._use.need.split)
        if not self._gathered:
            self._gathered = self._start(lambda mover: mover.move(stored, shape, *splits), *splits)

    def gathered(self) -> Tensor:
        self.start_gather()
        pending, self._gathered = self._gathered, None
        assert pending
        return pending()

    def take(self) -> Tensor:
        if not self._has_gradient:
            return self.gathered()
        # The graph holds this transfer, which must not hold the graph in turn.
        given, self._input = self._input, self._parameter
        local: Tensor = _Take.apply(given, self, given is not self._parameter)  # type: ignore[no-untyped-call]
        return local

    def abandon(self) -> None:
        self._input = self._parameter
        self.gathered()

    def start_sum(self, gradient: Tensor) -> None:
        shape, splits = self._shape, (self._use.need.gradient, self._cuts)
        is_spare = self._use.gradient_is_spare
        is_own = is_spare or is_exchange(self._mesh.grid, *splits)

        def task(mover: Mover) -> Tensor:
            local = mover.move(gradient, shape, *splits, is_spare=is_spare).contiguous()
            # Autograd cannot see that a DTensor shares memory, and a slice keeps all of it alive.
            is_all = local.untyped_storage().nbytes() == local.nbytes
            return local if is_own and is_all else local.clone()

        self._summed = self._start(task, *splits)

    def summed(self) -> DTensor:
        pending, self._summed = self._summed, None
        assert pending
        return DTensor(pending(), self._parameter._spec, requires_grad=False)


class _Ahead(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: DTensor, transfer: Transfer) -> Tensor:
        context.transfer = transfer
        return torch.empty(0, dtype=parameter.dtype)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.transfer.summed(), None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, given: Tensor, transfer: Transfer, is_ahead: bool) -> Tensor:
        context.transfer, context.is_ahead = transfer, is_ahead
        return transfer.gathered()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        [gradient], transfer = gradients, context.transfer
        transfer.start_sum(gradient)
        return gradient.new_empty(0) if context.is_ahead else transfer.summed(), None, None


class Weights:
    """The parameters' transfers in one forward pass. It expects the `uses` of the one before."""

    def __init__(self, mesh: Mesh, weights: Mapping[str, Weight], expected: Iterable[Use]) -> None:
        self._mesh, self._weights = mesh, weights
        self._expected = deque(expected if mesh.overlaps else ())
        self._window = bytes_ahead(each.nbytes for each in weights.values())
        self._started: dict[Use, Transfer] = {}
        self._taken: dict[Use, Tensor] = {}
        self._last_dropped: Transfer | None = None
        self._bytes_started = 0
        self.uses: dict[Use, None] = {}

    def take(self, weight: Weight, use: Use) -> Tensor:
        """The result lasts until backward, and serves every equal use."""
        if not (use.name and torch.is_grad_enabled()):
            return self._transfer(weight, use).take()
        if use not in self._taken:
            self._taken[use] = self._transfer(weight, use).take()
        return self._taken[use]

    def take_briefly(self, weight: Weight, use: Use) -> tuple[Tensor, Any]:
        """Also returns the hooks under which autograd saves the transfer in the result's place."""
        transfer = self._transfer(weight, use)
        local = transfer.take()
        storage = local.untyped_storage()._cdata

        def pack(saved: Tensor) -> Any:
            if saved.untyped_storage()._cdata != storage:
                return saved.detach()
            if self._last_dropped is not transfer:
                transfer.previous, self._last_dropped = self._last_dropped, transfer
            return saved.shape, saved.stride(), saved.storage_offset()

        return local, torch.autograd.graph.saved_tensors_hooks(pack, _unpacker(transfer))

    def _transfer(self, weight: Weight, use: Use) -> Transfer:
        self.uses[use] = None
        self._bytes_started -= weight.nbytes * (use in self._started)
        transfer = self._started.pop(use, None) or Transfer(self._mesh, weight, use)
        transfer.start_gather()
        while self._expected and self._bytes_started < self._window:
            coming = self._expected.popleft()
            if coming not in self.uses and coming.name in self._weights:
                self._started[coming] = Transfer(self._mesh, self._weights[coming.name], coming)
                self._started[coming].start_ahead()
                self._bytes_started += self._weights[coming.name].nbytes
        return transfer

    def close(self) -> None:
        for transfer in self._started.values():
            transfer.abandon()
        self._started, self._taken, self._expected = {}, {}, deque()


def _unpacker(transfer: Transfer) -> Callable[[Any], Tensor]:
    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        transfer.start_gather()
        if transfer.previous:
            transfer.previous.start_gather()
        return transfer.gathered().as_strided(*packed)

    return unpack
