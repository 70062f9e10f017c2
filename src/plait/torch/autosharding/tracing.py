"""Records a module's forward pass, without computing anything that depends on a parameter.

Masks and positions do not depend on one, so they are computed, and code that looks at them works.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree

from plait.errors import Error, UsageError
from plait.sharding.layout import Shape
from plait.torch.autosharding.applying import copy_with
from plait.torch.autosharding.calls import Call
from plait.torch.autosharding.proxies import (
    Proxy,
    batch_of,
    keeps_split,
    leader_of,
    replaced_parameters,
    weight_of,
)
from plait.torch.autosharding.rules import PLANNED, signature_of
from plait.torch.autosharding.sharded import Inputs, by_batch, name_of_input, output_split
from plait.torch.autosharding.signatures import Signature
from plait.torch.autosharding.splits import Grid, Split

_READ_VALUES = ("tolist", "numpy", "__array__", "__repr__", "__format__")


class Saved(NamedTuple):
    """What an operator keeps for backward."""

    inputs: frozenset[int] = frozenset()
    output: bool = False
    others: tuple[int, ...] = ()
    """The bytes of each tensor that it makes for the purpose."""


@dataclasses.dataclass(eq=False)
class Node:
    """A tensor, and the call that made it."""

    time: int
    shape: Shape
    itemsize: int
    has_gradient: bool
    kind: Hashable
    """Equal for equal calls, as those of repeated layers are."""
    name: str = ""
    inputs: tuple[Node, ...] = ()
    signature: Signature | None = None
    leader: int | None = None
    weight: tuple[str, int] | None = None
    """The parameter under which the plan has the call, and its position."""
    parameter: str | None = None
    split: Split | None = None
    """Of an input or an output of the module."""
    is_view: bool = False
    saved: Saved = dataclasses.field(default_factory=Saved)


class _Traced(Proxy):
    node: Node
    strides: tuple[int, ...]
    is_constant = False
    """Whether it would be a plain tensor, were it not on the meta device."""
    requires_grad: Any = property(lambda self: self.node.has_gradient)


class _Outcome(NamedTuple):
    result: Any
    signature: Signature | None
    saved: Saved
    aliases: list[int | None]
    """For each leaf of the result, the input whose memory it has."""
    same: list[bool]
    """And whether it is that very input."""


def arguments_of(example_inputs: Any) -> Inputs:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    is_several = isinstance(example_inputs, list | tuple)
    return tuple(example_inputs) if is_several else (example_inputs,), {}


def whole_inputs(example_inputs: Any, ranks: int) -> list[str]:
    """Those too short to have a batch for each rank."""
    leaves = pytree.tree_leaves_with_path(arguments_of(example_inputs))
    tensors = ((key, each) for key, each in leaves if isinstance(each, Tensor) and each.ndim)
    return [name_of_input(key) for key, each in tensors if len(each) < ranks]


class Trace:
    def __init__(
        self, module: nn.Module, example: Any, grid: Grid, training: bool, inputs: str, outputs: str
    ) -> None:
        self.nodes: list[Node] = []
        self.parameters: dict[str, Node] = {}
        self.outputs: list[Node] = []
        self.unknown: Counter[str] = Counter()
        """The operators that have no rule, and so run whole on every rank."""
        self._grid, self._training, self._time = grid, training, 0
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._kinds: dict[Hashable, int] = {}
        self._mode = fake_tensor.FakeTensorMode()
        self.batch = batch_of(arguments_of(example))
        buffers = {id(b): self._constant(b) if b.is_meta else b.clone() for b in module.buffers()}
        own = copy_with(module, {id(each): each for each in module.parameters()} | buffers)
        names = {id(each): name for name, each in own.named_parameters()}
        args, kwargs = self._inputs(example, inputs == "S0")
        with (
            torch.random.fork_rng(devices=[]),
            torch.set_grad_enabled(training),
            replaced_parameters(own, lambda _, __, each: self._parameter(names[id(each)], each)),
        ):
            try:
                result = (own.train() if training else own)(*args, **kwargs)
            except Error:
                raise
            except Exception as error:
                raise UsageError(f"the module fails on the example inputs: {error!r}") from error
        self._add_outputs(result, outputs)
        self.duration = self._time

    def _add(self, tensor: Tensor, kind: Hashable, **fields: Any) -> Node:
        has_gradient = self._training and tensor.requires_grad
        kind = self._kinds.setdefault(
            (kind, tensor.shape, tensor.dtype, has_gradient), len(self._kinds)
        )
        node = Node(self._time, tuple(tensor.shape), tensor.itemsize, has_gradient, kind, **fields)
        self.nodes.append(node)
        return node

    def _proxy(self, like: Tensor, node: Node, source: str | None = None) -> _Traced:
        proxy = _Traced(self, node.shape, torch.empty(0, dtype=like.dtype, device="cpu"), source)
        proxy.node, proxy.strides = node, like.stride()
        return proxy

    def _constant(self, like: Tensor) -> _Traced:
        proxy = self._proxy(like, self._add(like, "constant"))
        proxy.is_constant = True
        return proxy

    def _parameter(self, name: str, parameter: Tensor) -> _Traced:
        self.parameters[name] = self._add(parameter, "parameter", parameter=name)
        return self._proxy(parameter, self.parameters[name], name)

    def _inputs(self, example: Any, are_shares: bool) -> Inputs:
        whole = whole_inputs(example, self._grid.ranks(range(len(self._grid.sizes))))

        def given(key: Any, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if are_shares and x.ndim and name_of_input(key) not in whole:
                return self._proxy(x, self._add(x, "input", split=by_batch(self._grid, x.shape)))
            return self._constant(x) if x.is_meta else x.clone()

        inputs: Inputs = pytree.tree_map_with_path(given, arguments_of(example))
        return inputs

    def _add_outputs(self, result: Any, placement: str) -> None:
        self._time += 1
        is_lazy = keeps_split(result, self._training and placement == "R")
        for output in pytree.tree_leaves(result):
            if isinstance(output, _Traced) and is_lazy(output):
                self.outputs.append(output.node)
            elif isinstance(output, _Traced):
                split = output_split(self._grid, output.whole_shape, placement, self.batch)
                fields = {"inputs": (output.node,), "split": split, "is_view": True}
                self.outputs.append(self._add(output, ("output", split), **fields))

    def whole(self, proxy: _Traced) -> Tensor:
        self._time += 1
        node = self._add(proxy, "whole", inputs=(proxy.node,), is_view=True)
        result = _Traced(self, node.shape, proxy.sample, None)
        result.node, result.strides = node, proxy.strides
        return result

    def run(self, call: Call) -> Any:
        tensors, key = call.describe(_key_of)
        if (key := (key, torch.is_grad_enabled())) not in self._outcomes:
            self._outcomes[key] = self._find_outcome(call, tensors)
        outcome, changed = self._outcomes[key], call.changed(tensors)
        inputs = tuple(
            x.node if isinstance(x, _Traced) else self._add(x, "constant") for x in tensors
        )
        # In a running module these are plain tensors, which lead nothing.
        varying = [x.sample if isinstance(x, _Traced) and x.is_constant else x for x in tensors]
        leader = leader_of(varying) if not changed else changed[0]
        is_led = leader is not None and isinstance(varying[leader], Proxy)
        signature = outcome.signature if is_led else None
        if is_led and not signature:
            self.unknown[call.name] += 1
        weight = weight_of(varying) if signature and call.name in PLANNED else None
        fields: dict[str, Any] = {
            "name": call.name,
            "inputs": inputs,
            "signature": signature,
            "leader": leader,
        }
        if weight is not None:
            fields["weight"] = getattr(tensors[weight], "source", None), weight
        leaves, structure = pytree.tree_flatten(outcome.result)
        self._time += 1
        source = getattr(tensors[0], "source", None) if len(tensors) == 1 else None
        for index, (leaf, alias) in enumerate(zip(leaves, outcome.aliases, strict=True)):
            if not isinstance(leaf, Tensor):
                continue
            if alias is not None and outcome.same[index] and not changed:
                leaves[index] = tensors[alias]
                continue
            saved = outcome.saved if index == 0 else Saved()
            node = self._add(leaf, (key, is_led), is_view=alias == 0, saved=saved, **fields)
            if alias is not None and outcome.same[index]:
                leaves[index] = target = tensors[alias]
                if isinstance(target, _Traced):
                    target.node = node
            elif leaf.ndim == 0 and not leaf.is_floating_point():  # it may be used as a number
                leaves[index] = torch.zeros((), dtype=leaf.dtype)
            else:
                leaves[index] = proxy = self._proxy(leaf, node, source)
                proxy.is_constant = leader_of(varying) is None
        return pytree.tree_unflatten(leaves, structure)

    def _find_outcome(self, call: Call, tensors: list[Tensor]) -> _Outcome:
        """On fake tensors, or on zeros where those fail, as when a shape depends on values."""
        signature = signature_of(call, tensors)
        if call.name not in _READ_VALUES:
            with contextlib.suppress(RuntimeError), _silenced(fake_tensor.log), self._mode:
                return _observe(call, [_stand_in(x, torch.empty) for x in tensors], signature)
        zeros = [_stand_in(x, torch.zeros) if isinstance(x, _Traced) else x for x in tensors]
        return _observe(call, zeros, signature)


@contextlib.contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.strides if isinstance(tensor, _Traced) else tensor.stride()


def _key_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, _strides(tensor), tensor.requires_grad


def _stand_in(like: Tensor, make: Any) -> Tensor:
    shape, strides = like.shape, _strides(like)
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    flat: Tensor = make(max(span, 0), dtype=like.dtype, device="cpu")
    with torch.enable_grad():  # a leaf could not be changed in place
        flat = flat.requires_grad_().clone() if like.requires_grad else flat
        return flat.as_strided(shape, strides)


def _observe(call: Call, tensors: list[Tensor], signature: Signature | None) -> _Outcome:
    packed: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: packed[0]):
        result = call.with_tensors(tensors).run()
    leaves = pytree.tree_leaves(result)
    positions = {_memory(each): position for position, each in reversed(list(enumerate(tensors)))}
    outputs = {_memory(each) for each in leaves if isinstance(each, Tensor)}
    sizes = {_memory(each): each.untyped_storage().nbytes() for each in packed}
    saved = Saved(
        frozenset(positions[memory] for memory in sizes if memory in positions),
        bool(outputs & sizes.keys()),
        tuple(n for memory, n in sizes.items() if memory not in positions.keys() | outputs),
    )
    aliases = [positions.get(_memory(x)) if isinstance(x, Tensor) else None for x in leaves]
    same = [any(leaf is each for each in tensors) for leaf in leaves]
    return _Outcome(result, signature, saved, aliases, same)


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
