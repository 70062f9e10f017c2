"""What a sharded module does around a call: it checks the inputs, and gathers the outputs."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from plait.errors import MismatchError, UsageError
from plait.torch.autosharding.moves import Mesh
from plait.torch.autosharding.parts import Part
from plait.torch.autosharding.plan_file import PlanFile
from plait.torch.autosharding.proxies import (
    Proxy,
    batch_of,
    keeps_split,
    replaced_parameters,
)
from plait.torch.autosharding.running import Runner, is_in_backward
from plait.torch.autosharding.splits import Grid, Need, Split
from plait.torch.autosharding.weights import Use, Weight, Weights

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def by_batch(grid: Grid, shape: tuple[int, ...]) -> Split:
    return grid.sharded(shape, [0] * len(grid.sizes))


def output_split(grid: Grid, shape: tuple[int, ...], placement: str, batch: int) -> Split:
    """Only a tensor with a batch can be split along it."""
    has_batch = bool(shape) and (shape[0] == batch or shape[0] >= np.prod(grid.sizes))
    return by_batch(grid, shape) if placement == "S0" and has_batch else grid.whole


class Sharding:
    """Makes a module whose parameters are DTensors run as its plan says."""

    def __init__(self, module: nn.Module, plan: PlanFile, mesh: Mesh) -> None:
        self._plan, self._mesh, self._runner = plan, mesh, Runner(mesh, plan.parameters)
        self._uses: dict[tuple[str, bool], list[Use]] = {}
        self._is_generating = False
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        for path, owner in module.named_modules():
            own = {key: names.get(id(parameter)) for key, parameter in owner._parameters.items()}
            vars(owner)["_names_in_plan"] = own
            # Any submodule may be the outermost: users call them, and so does checkpointing.
            if owner is module or next(owner.parameters(), None) is not None:
                wrap_method(owner, "forward", self._forward, owner, path)
        wrap_method(module, "generate", self._generate, module)

    def _forward(
        self,
        module: nn.Module,
        path: str,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._runner.weights is not None:
            return forward(*args, **kwargs)
        if is_in_backward():  # a checkpoint computes its part again
            with self.running(module, path, batch_of((args, kwargs))):
                return forward(*args, **kwargs)
        plan, is_as_planned = self._plan, not path and not self._is_generating
        with (
            torch.set_grad_enabled(plan.training and torch.is_grad_enabled()),
            self.agreed(module, (args, kwargs), is_as_planned and plan.inputs == "S0") as inputs,
            self.running(module, path, batch_of(inputs)),
        ):
            result = forward(*inputs[0], **inputs[1])
            return self._gathered(result, plan.outputs if is_as_planned else "R")

    def _generate(
        self, module: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """All ranks sample from one generator, or their tokens would part."""
        before, self._is_generating = self._is_generating, True
        try:
            with self.agreed(module, (args, kwargs), False):
                return generate(*args, **kwargs)
        finally:
            self._is_generating = before

    @contextlib.contextmanager
    def running(self, module: nn.Module, path: str, batch: int) -> Iterator[None]:
        """Within it, the module's parameters are proxies."""
        runner, named = self._runner, dict[str, Weight]()

        def replace(owner: nn.Module, key: str, parameter: Tensor) -> Tensor:
            if not isinstance(parameter, DTensor):
                return parameter
            name = vars(owner).get("_names_in_plan", {}).get(key) or ""
            weight = Weight.of(runner, self._mesh, parameter, name)
            # A tie that was undone leaves two parameters with one name.
            if name and named.setdefault(name, weight) is not weight:
                return Weight.of(runner, self._mesh, parameter, "")
            return weight

        occasion = path, torch.is_grad_enabled()
        with replaced_parameters(module, replace):
            weights = Weights(self._mesh, named, self._uses.get(occasion, ()))
            runner.weights, runner.batch = weights, batch
            try:
                yield
            finally:
                runner.weights = None
                weights.close()
        self._uses[occasion] = list(weights.uses)

    @contextlib.contextmanager
    def agreed(self, module: nn.Module, inputs: Inputs, are_shares: bool) -> Iterator[Inputs]:
        """Checks that the ranks were called alike, and lends them the first one's generator."""
        leaves, structure = pytree.tree_flatten_with_path(inputs)
        facts: dict[str, object] = {"training": (module.training, torch.is_grad_enabled())}
        lengths: dict[int, int] = {}
        for position, (key, leaf) in enumerate(leaves):
            name = name_of_input(key)
            if isinstance(leaf, Tensor) and not isinstance(leaf, Proxy | DTensor):
                if are_shares and leaf.ndim and name not in self._plan.whole_inputs:
                    lengths[position], facts[name] = len(leaf), (leaf.dtype, leaf.shape[1:])
                else:
                    facts[name] = leaf.dtype, leaf.shape, _checksum(leaf)
            elif isinstance(leaf, int | float | complex | str | np.number | np.bool_):
                facts[name] = str(leaf)  # NaN equals itself only as text
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
                facts[name] = leaf.dtype, leaf.shape, zlib.crc32(leaf.tobytes())
        state, group, first = torch.get_rng_state(), self._mesh.group, self._mesh.ranks[0]
        replies = group.allgather_object((facts, list(lengths.values()), _checksum(state)))
        theirs, their_lengths, states = zip(
            *(replies[rank] for rank in self._mesh.ranks), strict=True
        )
        _require_equal(theirs, self._mesh.device_mesh.mesh.flatten().tolist())
        values = [leaf for _, leaf in leaves]
        for position, shares in zip(lengths, zip(*their_lengths, strict=True), strict=True):
            values[position] = self._joined(values[position], shares)
        if len(set(states)) > 1:
            torch.set_rng_state(group.broadcast(state.clone(), root=first))
        try:
            yield pytree.tree_unflatten(values, structure) if lengths else inputs
        finally:
            if _checksum(state) != states[0]:
                torch.set_rng_state(state)

    def _joined(self, local: Tensor, shares: tuple[int, ...]) -> Part:
        grid, shape = self._mesh.grid, (sum(shares), *local.shape[1:])
        split = by_batch(grid, shape)
        due = tuple(len(grid.extent(shape[0], 0, split, place)) for place in np.ndindex(grid.sizes))
        if shares != due:
            raise UsageError(
                f"the ranks' shares of a batch of {shape[0]} must be {due}, not {shares}"
            )
        return Part(self._runner, shape, local, None, split)

    def _gathered(self, result: Any, placement: str) -> Any:
        runner, grid = self._runner, self._mesh.grid
        is_lazy = keeps_split(result, torch.is_grad_enabled() and placement == "R")

        def gather(output: Tensor) -> Tensor:
            if isinstance(output, Part) and any(output.cuts) and is_lazy(output):
                return output
            split = output_split(grid, tuple(output.shape), placement, runner.batch)
            return runner.take(output, Need(split, split))

        return pytree.tree_map_only(Tensor, gather, result)


def wrap_method(owner: nn.Module, name: str, wrapper: Callable[..., Any], *first: Any) -> None:
    """Of this instance, if it has it. Libraries read the signature, which stays."""
    if callable(method := getattr(owner, name, None)) and not isinstance(method, nn.Module):
        vars(owner)[name] = functools.update_wrapper(
            functools.partial(wrapper, *first, method), method
        )


def name_of_input(key: Any) -> str:
    """Such as "input [0]" or "input ['labels']"."""
    return f"input {pytree.keystr(key[1:])}"


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().to_dense().resolve_conj().reshape(-1).contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0


def _require_equal(facts: tuple[dict[str, object], ...], ranks: list[int]) -> None:
    for rank, own in zip(ranks, facts, strict=True):
        for name in (name for name in facts[0] | own if facts[0].get(name) != own.get(name)):
            raise MismatchError(
                f"ranks {ranks[0]} and {rank} called the sharded module with a difference in "
                f'{name}. All ranks pass the same whole batch, or with inputs="S0" shares of one '
                "that are padded to the same length"
            )
