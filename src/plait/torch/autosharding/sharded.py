"""Runs a trace on each rank's parts, with a resharding wherever the plan has one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as TorchShard
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from plait.errors import UsageError
from plait.runtime.group import Group
from plait.sharding import Layout, Partial, Shard, reshard
from plait.sharding import Replicate as Whole
from plait.sharding.graph import Need, Option, gradient_of
from plait.sharding.layout import Shape
from plait.torch.autosharding.options import REPLICATED, Graph, is_tensor, output_name
from plait.torch.autosharding.rules import argument, name_of
from plait.torch.autosharding.tracing import Trace, value_of
from plait.torch.dtensor import as_dtensor, group_of

Mover = Callable[[Tensor], Tensor]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, there: Mover, back: Mover) -> Tensor:
        context.back = back
        return there(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient), None, None


def _moved(there: Mover, back: Mover, x: Tensor) -> Any:
    return _Move.apply(x, there, back)  # type: ignore[no-untyped-call]


class ShardedModule(nn.Module):
    """It has the module's parameters under their names, as DTensors, and takes the traced inputs.

    All ranks call it, and run backward, together.
    """

    def __init__(
        self,
        module: nn.Module,
        trace: Trace,
        graph: Graph,
        choices: Mapping[str, Option],
        mesh: DeviceMesh,
        for_training: bool,
    ) -> None:
        super().__init__()
        self.training = trace.training
        group, ranks = group_of(mesh)
        writer = _Writer(trace, graph, choices, group, ranks)
        # The wrapper keeps it from becoming a submodule.
        self._forward = functools.partial(writer.module())
        self._trace, self._inputs = trace, writer.inputs
        self._has_modes, self._for_training = writer.has_modes, for_training
        # The plan says how gradients add up only for the tensors that had one when it was made.
        self._differentiable = {name for name, each in graph.operators.items() if each.has_gradient}
        self._constants: dict[str, Tensor] = {}
        made: dict[int, nn.Parameter] = {}
        for name, (kind, path) in trace.state.items():
            if kind == InputKind.PARAMETER:
                whole = module.get_parameter(path)
                made[id(whole)] = _sharded(whole, writer.layout(choices[name].output), group, mesh)
            elif kind != InputKind.BUFFER:
                self._constants[path] = trace.program.constants[path]
        for path, parameter in module.named_parameters(remove_duplicate=False):
            self._owner(path).register_parameter(path.rpartition(".")[2], made[id(parameter)])
        saved = module.state_dict().keys()
        for path, buffer in module.named_buffers(remove_duplicate=False):
            own = group.broadcast(buffer.clone(), root=ranks[0])
            self._owner(path).register_buffer(path.rpartition(".")[2], own, path in saved)

    def _owner(self, path: str) -> nn.Module:
        owner: nn.Module = self
        for name in path.split(".")[:-1]:
            if name not in owner._modules:
                owner.add_module(name, nn.Module())
            owner = owner.get_submodule(name)
        return owner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        if self._has_modes and self.training != trace.training:
            mode = "training" if trace.training else "evaluation"
            raise UsageError(f"the module was traced in {mode} mode; shard it again for the other")
        in_order = {name: kwargs[name] for name in trace.keywords if name in kwargs} | kwargs
        given, structure = pytree.tree_flatten((args, in_order))
        if structure != trace.program.call_spec.in_spec:
            raise UsageError("the module must be called as it was with the example inputs")
        values = dict(zip(trace.inputs, given, strict=True))
        for name, expected in self._inputs.items():
            found = values[name]
            if isinstance(found, Tensor):
                found = tuple(found.shape), found.dtype
            if found != expected:
                raise UsageError(f"the plan has {expected} for the input {name}, not {found}")
        for name, (kind, path) in trace.state.items():
            value: Any = (
                self._constants[path]
                if path in self._constants
                else operator.attrgetter(path)(self)
            )
            values[name] = value.to_local() if kind == InputKind.PARAMETER else value
        with torch.set_grad_enabled(self._for_training and torch.is_grad_enabled()):
            for name in values.keys() - self._differentiable if torch.is_grad_enabled() else ():
                if getattr(values[name], "requires_grad", False):
                    raise UsageError(f"{name} requires a gradient, but did not when it was sharded")
            results = self._forward(values)
        outputs = []
        for result, buffer in zip(results, trace.mutated, strict=True):
            if buffer:
                self.get_buffer(buffer).copy_(result.detach())
            else:
                outputs.append(result)
        return pytree.tree_unflatten(outputs, trace.program.call_spec.out_spec)


def _sharded(whole: Tensor, layout: Layout, group: Group, mesh: DeviceMesh) -> nn.Parameter:
    """The first rank's values count."""
    first = Layout(1, "R", layout.ranks[:1])
    given = whole.detach() if group.rank == layout.ranks[0] else whole.new_empty(0)
    local = reshard(group, given, whole.shape, first, layout)
    [placement] = layout.placements
    theirs = TorchShard(placement.dim) if isinstance(placement, Shard) else Replicate()
    spread: DTensor = as_dtensor(local, mesh, [theirs], whole.shape)
    return nn.Parameter(spread, whole.requires_grad)


class _Writer:
    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        choices: Mapping[str, Option],
        group: Group,
        ranks: list[int],
    ) -> None:
        self._trace, self._graph, self._choices = trace, graph, choices
        self._group, self._ranks = group, ranks
        self._new = fx.Graph()
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._moved: dict[tuple[fx.Node, Need], fx.Node] = {}
        self._seeds = itertools.count(int(group.broadcast(torch.randint(1 << 60, ()))), group.size)
        self.inputs: dict[str, object] = {}
        """The local shape and the dtype of each, or its value if it is no tensor."""
        self.has_modes = False

    def layout(self, layout: Layout) -> Layout:
        return Layout(layout.mesh, layout.placements, self._ranks)

    def _local_shape(self, node: fx.Node) -> Shape:
        return self.layout(self._choices[node.name].output).box(
            value_of(node).shape, self._group.rank
        )[1]

    def module(self) -> fx.GraphModule:
        values = self._new.placeholder("values")
        for node in self._trace.graph.nodes:
            if node.op == "placeholder":
                self._nodes[node] = self._new.call_function(operator.getitem, (values, node.name))
                if node.name in self._trace.inputs:
                    value = value_of(node)
                    self.inputs[node.name] = (
                        (self._local_shape(node), value.dtype) if is_tensor(node) else value
                    )
            elif node.op == "get_attr":
                self._nodes[node] = self._new.node_copy(node)
            elif node.op == "output":
                self._new.output([self._result(*each) for each in enumerate(node.args[0])])
            else:
                self._nodes[node] = self._call(node)
        return fx.GraphModule(self._trace.program.graph_module, self._new)

    def _result(self, position: int, node: Any) -> Any:
        if not is_tensor(node):
            return self._nodes[node] if isinstance(node, fx.Node) else node
        return self._input(node, self._choices[output_name(position)].needs[0])

    def _input(self, node: fx.Node, need: Need) -> fx.Node:
        if (node, need) not in self._moved:
            given, shape = self._choices[node.name].output, tuple(value_of(node).shape)
            gradients = need.gradient or gradient_of(need.layout), gradient_of(given)
            self._moved[node, need] = self._nodes[node]
            if given != need.layout or gradients[0] != gradients[1]:
                there, back = self._mover(shape, given, need.layout), self._mover(shape, *gradients)
                self._moved[node, need] = self._apply(
                    functools.partial(_moved, there, back), self._nodes[node]
                )
        return self._moved[node, need]

    def _mover(self, shape: Shape, source: Layout, target: Layout) -> Mover:
        group, source, target = self._group, self.layout(source), self.layout(target)
        [before], [after] = source.placements, target.placements
        if source == target:
            return lambda x: x.view_as(x)
        if isinstance(before, Whole) and isinstance(after, Shard):  # no rank need wait for another
            offset, local = target.box(shape, group.rank)
            axis = after.dim
            return lambda x: x.narrow(axis, offset[axis], local[axis]).clone(
                memory_format=torch.contiguous_format
            )
        return functools.partial(_reshard, group, shape, source, target)

    def _apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        def step(*args: Any, **kwargs: Any) -> Any:  # fx wants a function with a name
            return function(*args, **kwargs)

        return self._new.call_function(step, args, kwargs)

    def _call(self, node: fx.Node) -> fx.Node:
        option, name = self._choices[node.name], name_of(node)
        needs = iter(option.needs)
        args: Any
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs),
            lambda each: self._input(each, next(needs)) if is_tensor(each) else self._nodes[each],
        )
        target: Any = node.target
        if self._graph.signatures[node.name].takes_shape:
            # A moved tensor may have other strides than the traced one, so a view may need a copy.
            method = "expand" if name == "expand" else "reshape"
            return self._new.call_method(method, (args[0], self._local_shape(node)))
        bias = {"linear": 2, "addmm": 0}.get(name, len(args))
        has_terms = isinstance(option.output.placements[0], Partial)
        if has_terms and bias < len(args) and args[bias] is not None and self._group.rank:
            # Only one term has the bias. The others keep it in the graph, as backward has a move.
            args = (
                *args[:bias],
                self._new.call_function(operator.mul, (args[bias], 0)),
                *args[bias + 1 :],
            )
        if isinstance(target, torch._ops.OpOverload):
            modes = ("train", "training", "dropout_p", "use_input_stats")
            self.has_modes |= "batch_norm" in name or any(
                a.name in modes for a in target._schema.arguments
            )
            if _draws(node):
                return self._apply(self._seeded(target, option.name != REPLICATED), *args, **kwargs)
        return self._new.call_function(target, args, kwargs)

    def _seeded(self, target: Callable[..., Any], is_split: bool) -> Callable[..., Any]:
        """Replicas must draw the same numbers, and shards different ones."""
        seeds, own = self._seeds, self._group.rank * is_split

        def run(*args: Any, **kwargs: Any) -> Any:
            with _seed(next(seeds) + own):
                return target(*args, **kwargs)

        return run


def _reshard(group: Group, shape: Shape, source: Layout, target: Layout, x: Tensor) -> Tensor:
    moved: Tensor = reshard(group, x, shape, source, target)
    return moved


def _draws(node: fx.Node) -> bool:
    assert isinstance(node.target, torch._ops.OpOverload)
    is_off = not all(argument(node, name, True) for name in ("train", "training", "p", "dropout_p"))
    return torch.Tag.nondeterministic_seeded in node.target.tags and not is_off


@contextlib.contextmanager
def _seed(seed: int) -> Iterator[None]:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
