"""Runs each operator of a sharded module on the ranks' parts, after the moves that it needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from plait.errors import UsageError
from plait.sharding.layout import Shape
from plait.torch.autosharding import choices, local_forms
from plait.torch.autosharding.calls import Call
from plait.torch.autosharding.choices import Choice
from plait.torch.autosharding.moves import Mesh
from plait.torch.autosharding.parts import Copy, Memory, Part, overwrite
from plait.torch.autosharding.plan_file import ParameterPlan
from plait.torch.autosharding.proxies import leader_of, weight_of
from plait.torch.autosharding.rules import PLANNED, signature_of
from plait.torch.autosharding.signatures import Signature
from plait.torch.autosharding.splits import Need, Split
from plait.torch.autosharding.weights import Use, Weight, Weights

_MOST_PREPARED = 1 << 14
# They would act on a gathered copy, which is not in the graph.
_ONLY_OF_WHOLE_TENSORS = ("register_hook", "retain_grad", "data_ptr", "untyped_storage", "stride")


class _Prepared(NamedTuple):
    """All that equal calls have in common."""

    signature: Signature | None
    choice: Choice
    run: Callable[[Call], Any]
    lengths: dict[int, int]
    """Of the output's split axes."""
    changed: list[int]
    weight: int | None = None
    """The input under whose name the plan has the call."""
    regathers: bool = False
    may_copy: bool = False


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Runner:
    def __init__(self, mesh: Mesh, parameters: Mapping[str, ParameterPlan]) -> None:
        self._mesh, self._parameters = mesh, parameters
        self._mover, self._whole = mesh.mover, Need(mesh.grid.whole, mesh.grid.whole)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._writes = 0
        self.batch = 1
        self.weights: Weights | None = None
        """Set while the module runs."""

    def __deepcopy__(self, _: object) -> Runner:
        return Runner(self._mesh, self._parameters)

    def run(self, call: Call) -> Any:
        tensors, key = call.describe(_key_of)
        if (prepared := self._prepared.get((key, self.batch))) is None:
            if len(self._prepared) > _MOST_PREPARED:
                self._prepared.clear()
            prepared = self._prepared[key, self.batch] = self._prepare(call, tensors)
        if not torch.is_grad_enabled():
            _refuse_hidden_gradients(tensors)
        choice, taken, hooks = prepared.choice, [], None
        for position, (tensor, need) in enumerate(zip(tensors, choice.needs, strict=True)):
            if isinstance(tensor, Weight):
                use = Use(tensor.source or "", need, position == prepared.weight)
                local, hooks = self._take_weight(tensor, use, prepared.regathers, hooks)
            else:
                local = self.take(tensor, need, may_share=not prepared.changed)
            taken.append(local)
        with hooks or _NO_HOOKS:
            result = prepared.run(call.with_tensors(taken))
        for position in prepared.changed:
            self._write_back(tensors[position], taken[position], choice.needs[position].split)
        if isinstance(result, Tensor):
            return self._wrap(prepared, tensors, taken, result)
        wrap = functools.partial(self._wrap, prepared, tensors, taken)
        if prepared.signature:
            return type(result)([wrap(each) for each in result])
        return result if call.name == "tolist" else pytree.tree_map_only(Tensor, wrap, result)

    def _prepare(self, call: Call, tensors: list[Tensor]) -> _Prepared:
        grid, changed = self._mesh.grid, call.changed(tensors)
        signature, leader = signature_of(call, tensors), leader_of(tensors)
        assert leader is not None
        led: Any = tensors[changed[0] if changed else leader]
        if signature is None or not isinstance(led, Part):
            if call.name in _ONLY_OF_WHOLE_TENSORS and any(getattr(led, "cuts", ())):
                raise UsageError(f"{call.name} is not possible for a tensor that is split")
            return _Prepared(None, choices.whole(grid, len(tensors)), Call.run, {}, changed)
        shapes = [tuple(each.shape) for each in tensors]
        weight = weight_of(tensors) if call.name in PLANNED else None
        plan = (
            None if weight is None else self._parameters.get(getattr(tensors[weight], "source", ""))
        )
        if plan and call.name in plan.uses:
            choice = choices.planned(grid, signature, shapes, plan.uses[call.name], self.batch)
        else:
            choice = choices.following(grid, signature, shapes, (changed or [leader])[0], led.cuts)
        lengths = choices.lengths_of(signature, shapes)
        axes = (cut.axis for cut in choice.output if cut)
        return _Prepared(
            signature,
            choice,
            self._local_form(signature, choice, shapes),
            {axis: lengths[signature.output[axis] or ""][0] for axis in axes},
            changed,
            weight,
            bool(plan and plan.regathers),
            call.name in local_forms.MAY_COPY,
        )

    def _local_form(
        self, signature: Signature, choice: Choice, shapes: list[Shape]
    ) -> Callable[[Call], Any]:
        grid, place = self._mesh.grid, self._mover.place
        if signature.draws and any(choice.labels):
            own = [index if label else 0 for index, label in zip(place, choice.labels, strict=True)]
            return functools.partial(_seeded, int(np.ravel_multi_index(own, grid.sizes)))
        if not signature.form:
            return Call.run
        local_shape = grid.local_shape(signature.shape or (), choice.output, place)
        share = local_forms.Share(self._mover, signature, choice, shapes, local_shape)
        return functools.partial(getattr(local_forms, signature.form), share)

    def _take_weight(
        self, weight: Weight, use: Use, regathers: bool, hooks: Any
    ) -> tuple[Tensor, Any]:
        weights = self.weights or Weights(self._mesh, {}, ())
        is_gathered = weight.cuts != use.need.split
        if regathers and use.gradient_is_spare and is_gathered and torch.is_grad_enabled():
            return weights.take_briefly(weight, use)
        return weights.take(weight, use), hooks

    def take(self, tensor: Tensor, need: Need, *, may_share: bool = True) -> Tensor:
        """A rank's part of any tensor. A plain one is the same on all ranks."""
        if isinstance(tensor, DTensor):
            tensor = Weight.of(self, self._mesh, tensor, "")
        if not isinstance(tensor, Part):
            return self._mover.take(tensor, tuple(tensor.shape), self._whole.split, need)
        if isinstance(tensor, Weight):
            return self._take_weight(tensor, Use(tensor.source or "", need, False), False, None)[0]
        if tensor.cuts == need.split == need.gradient:
            return tensor.local
        if not may_share:
            return self._mover.take(tensor.local, tensor.whole_shape, tensor.cuts, need)
        if (key := (need, self._writes, torch.is_grad_enabled())) not in tensor.moved:
            tensor.moved = {k: x for k, x in tensor.moved.items() if k[1] == self._writes}
            tensor.moved[key] = self.take(tensor, need, may_share=False)
        return tensor.moved[key]

    def whole(self, proxy: Tensor) -> Tensor:
        return self.take(proxy, self._whole)

    def _write_back(self, tensor: Tensor, local: Tensor, split: Split) -> None:
        self._writes += 1
        if not isinstance(tensor, Part):
            return
        if split != tensor.cuts:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(tensor, Weight)):
                overwrite(self._mover, tensor.whole_shape, tensor.local, tensor.cuts, local, split)
        if tensor.memory:
            tensor.memory.spread_write(self._mover)

    def _wrap(
        self, prepared: _Prepared, tensors: list[Tensor], taken: list[Tensor], local: Tensor
    ) -> Tensor:
        signature, choice, first = prepared.signature, prepared.choice, tensors[0]
        for position in prepared.changed:
            if local is taken[position]:
                return tensors[position]
        if isinstance(first, Part) and local is taken[0] and first.cuts == choice.output:
            return first
        lengths = prepared.lengths
        shape = tuple([lengths.get(axis, n) for axis, n in enumerate(local.shape)])
        if choice.produced != choice.output:
            need = Need(choice.output, choice.output)
            local = self._mover.take(local, shape, choice.produced, need)
        is_view = signature.is_view if signature else local_forms.is_view_of(local, taken[0])
        is_view = is_view and isinstance(first, Part)
        if not (lengths or is_view or self._stays_part(local)):
            return local
        source = getattr(first, "source", None) if len(tensors) == 1 else None
        part = Part(self, shape, local, source, choice.output)
        if is_view and isinstance(first, Part):
            part.memory = _memory_of_view(prepared, first, taken[0], local)
        return part

    def _stays_part(self, whole: Tensor) -> bool:
        """Whole activations do, so that their users can share a gradient's sum."""
        return whole.is_floating_point() and (self.weights is not None or is_in_backward())


_NO_HOOKS = contextlib.nullcontext()


def _key_of(tensor: Tensor) -> Hashable:
    return tensor.key if isinstance(tensor, Part) else (tensor.shape, tensor.dtype)


def _memory_of_view(
    prepared: _Prepared, first: Part, taken: Tensor, local: Tensor
) -> Memory | None:
    """None where the plain module would have a copy too, as `reshape` may make."""
    split, is_copy = prepared.choice.needs[0].split, not local_forms.is_view_of(local, taken)
    if split == first.cuts and not is_copy:
        return first.shared_memory()
    if prepared.may_copy and not local_forms.is_row_major(first.local, first.whole_shape):
        return None
    return Memory(Copy(first, local.view(taken.shape) if is_copy else taken, split))


def _refuse_hidden_gradients(tensors: list[Tensor]) -> None:
    """Only within a custom `Function` are both of autograd's modes off."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() or is_in_backward():
        return
    if any(isinstance(each, Part) and each.requires_grad for each in tensors):
        raise UsageError(
            "a custom autograd Function would lose the gradient of a sharded module's tensor. Pass "
            "it each tensor that it uses, and call it as Name.apply(...), not through a saved "
            "alias. To checkpoint, pass use_reentrant=False"
        )


def _seeded(shard: int, call: Call) -> Any:
    """The ranks' generators agree. Replicas must draw the same numbers, and shards other ones."""
    with _generator_seeded(int(torch.randint(1 << 62, ())) + shard):
        return call.run()


@contextlib.contextmanager
def _generator_seeded(seed: int) -> Iterator[None]:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
