"""`autoshard`, and the plan that it returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from plait import errors
from plait.cost import units
from plait.errors import MismatchError, UsageError
from plait.formats import files
from plait.runtime.group import Group
from plait.sharding.graph import Rates
from plait.sharding.solver import solve
from plait.topology.printable import printable
from plait.torch.autosharding import layers
from plait.torch.autosharding.options import Graph
from plait.torch.autosharding.rates import measure_rates
from plait.torch.autosharding.rules import name_of
from plait.torch.autosharding.sharded import ShardedModule
from plait.torch.autosharding.tracing import Trace
from plait.torch.dtensor import group_of

FORMAT = "plait-sharding"

Edge = Literal["R", "S0"]


class _File(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    format: str = FORMAT
    version: int = files.VERSION
    ranks: Annotated[int, msgspec.Meta(ge=1)]
    training: bool
    inputs: Edge
    outputs: Edge
    trace: str
    """A hash of the graph that the choices are for."""
    compute_seconds: float
    move_seconds: float
    parameter_bytes: int
    unknown: dict[str, int]
    layers: dict[str, str]
    choices: dict[str, str]


class ShardingPlan:
    """An option for each operator of one module, at the shapes of its example inputs."""

    def __init__(
        self, file: _File, traced: tuple[nn.Module, Any, DeviceMesh, Trace] | None = None
    ) -> None:
        self._file, self._traced = file, traced
        self.layers: dict[str, str] = file.layers
        """The strategy of each layer that has a weight."""
        self.unknown: dict[str, int] = file.unknown
        """How often each operator without a rule occurs. Those run whole on every rank."""
        self.seconds: float = file.compute_seconds + file.move_seconds
        self.parameter_bytes: int = file.parameter_bytes

    def __str__(self) -> str:
        file, width = self._file, max(map(len, self.layers), default=0)
        unknown = ", ".join(f"{name} ({count})" for name, count in self.unknown.items())
        lines = [
            f"{'training' if file.training else 'inference'} on {file.ranks} ranks: "
            f"{units.duration(file.compute_seconds)} of computing, "
            f"{units.duration(file.move_seconds)} of resharding, "
            f"{units.size(file.parameter_bytes)} of parameters a rank",
            *(f"  {name:{width}}  {strategy}" for name, strategy in self.layers.items()),
            *[f"replicated for lack of a rule: {unknown}"] * bool(unknown),
        ]
        return "\n".join(map(printable, lines))

    def save(self, path: files.FilePath) -> None:
        files.write(path, files.encode(self._file))

    @classmethod
    def load(cls, path: files.FilePath) -> ShardingPlan:
        with files.blaming(path):
            if files.tag_of(text := files.read(path)) != FORMAT:
                raise UsageError(f'expected "format": "{FORMAT}"')
            return cls(files.decode(text, FORMAT, _File))

    def apply(
        self, module: nn.Module, example_inputs: Any = None, mesh: DeviceMesh | None = None
    ) -> nn.Module:
        """Return a sharded module with rank 0's parameters, and leave `module` as it is.

        All ranks call it. A plan from a file needs the example inputs and the mesh again.
        """
        file, (first, first_inputs, first_mesh, trace) = self._file, self._traced or (None,) * 4
        mesh = first_mesh if mesh is None else mesh
        if mesh is None or (example_inputs is None and trace is None):
            raise UsageError("a plan from a file needs example_inputs and mesh")
        if (
            trace is None
            or module is not first
            or example_inputs is not None
            or module.training != trace.training
        ):
            trace = Trace(module, first_inputs if example_inputs is None else example_inputs)
        if (_group_of(mesh).size, trace.fingerprint()) != (file.ranks, file.trace):
            raise UsageError(
                f"the plan is for {file.ranks} ranks and another graph, or other shapes"
            )
        graph = Graph(trace, module, file.ranks, file.training, file.inputs, file.outputs)
        choices = {}
        for name, each in graph.operators.items():
            if not (named := [o for o in each.options if o.name == file.choices.get(name)]):
                raise UsageError(f"the plan has no valid choice for {name!r}")
            choices[name] = named[0]
        _require_equal(_group_of(mesh), files.encode(file), "plans")
        return ShardedModule(module, trace, graph, choices, mesh, file.training)


def autoshard(
    module: nn.Module,
    example_inputs: Any,
    mesh: DeviceMesh,
    *,
    training: bool = True,
    memory_limit: int | None = None,
    pins: Mapping[str, str] | None = None,
    inputs: Edge = "R",
    outputs: Edge = "R",
    rates: Rates | None = None,
) -> ShardingPlan:
    """Find the cheapest sharding of `module` on a mesh of one dimension. All its ranks call it.

    `example_inputs` are those of the whole batch: a tensor, a tuple, or a dict of keywords. With
    `inputs` or `outputs` "S0", each rank passes or gets only its share of the batch. `pins` gives
    layers a strategy, and `memory_limit` bounds a rank's bytes of parameters.
    """
    group = _group_of(mesh)
    if {inputs, outputs} - {"R", "S0"}:
        raise UsageError(f'inputs and outputs are "R" or "S0", not {inputs!r} and {outputs!r}')
    trace = Trace(module, example_inputs)
    _require_equal(group, trace.fingerprint().encode(), "modules or example inputs")
    graph = Graph(trace, module, group.size, training, inputs, outputs)
    named = layers.layers_of(trace, graph)
    operators = layers.pinned(graph, named, pins or {})
    rates = rates or measure_rates(
        group, next((p.dtype for p in module.parameters()), torch.float32)
    )

    def answer() -> _File:
        solution = solve(operators, group.topology, rates, memory_limit=memory_limit)
        return _File(
            ranks=group.size,
            training=training,
            inputs=inputs,
            outputs=outputs,
            trace=trace.fingerprint(),
            compute_seconds=solution.compute,
            move_seconds=solution.moves,
            parameter_bytes=solution.memory,
            unknown=dict(Counter(map(name_of, graph.unknown))),
            layers=layers.strategies_of(named, solution.choices),
            choices={name: option.name for name, option in solution.choices.items()},
        )

    # One rank solves, as a time limit could end the others' searches elsewhere.
    reply: _File | tuple[str, str] = ("", "")
    try:
        reply = answer() if group.rank == 0 else reply
    except errors.Error as error:
        reply = type(error).__name__, str(error)
    reply = msgspec.json.decode(
        _from_rank_0(group, msgspec.json.encode(reply)), type=_File | tuple[str, str]
    )
    if isinstance(reply, tuple):
        raise getattr(errors, reply[0])(reply[1])
    return ShardingPlan(reply, (module, example_inputs, mesh, trace))


def _group_of(mesh: DeviceMesh) -> Group:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise UsageError(f"autoshard takes a DeviceMesh of one dimension, not {mesh!r}")
    return group_of(mesh)[0]


def _from_rank_0(group: Group, data: bytes) -> bytes:
    [length] = group.broadcast(np.array([len(data)]))
    return bytes(group.broadcast(bytearray(data if group.rank == 0 else int(length))))


def _require_equal(group: Group, data: bytes, what: str) -> None:
    differs = group.allgather(np.array([_from_rank_0(group, data) != data]))
    if differs.any():
        raise MismatchError(f"ranks 0 and {differs.argmax()} have different {what}")
