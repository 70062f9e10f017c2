"""`autoshard`, and the plan that it returns."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from plait import errors
from plait.cost import units
from plait.errors import MismatchError, UsageError
from plait.formats import files
from plait.sharding.graph import Rates
from plait.topology.printable import printable
from plait.torch.autosharding import plan_file
from plait.torch.autosharding.applying import shard
from plait.torch.autosharding.costs import Setting
from plait.torch.autosharding.layers import Pins, layers_of
from plait.torch.autosharding.moves import Mesh, mesh_of
from plait.torch.autosharding.plan_file import Edge, ParameterPlan, PlanFile, PlanFile1
from plait.torch.autosharding.rates import MovePrices, measure_rates
from plait.torch.autosharding.search import Solution, search
from plait.torch.autosharding.splits import most_elements
from plait.torch.autosharding.tracing import Trace, whole_inputs


class ShardingPlan:
    """How each parameter of a module is stored, and how the products with it are split."""

    def __init__(self, file: PlanFile | PlanFile1, mesh: DeviceMesh | None = None) -> None:
        self._file, self._mesh = file, mesh
        self.layers: dict[str, str] = file.layers
        """The strategy of each layer that has a weight, for each dimension of the mesh."""
        self.unknown: dict[str, int] = file.unknown
        """How often each operator without a rule occurs. Those run whole on every rank."""
        self.seconds: float = file.compute_seconds + file.move_seconds
        self.parameter_bytes: int = file.parameter_bytes
        """What a rank stores of the parameters."""
        self.peak_bytes: int | None = file.peak_bytes
        """The most that a rank holds in a step on the example. A file of version 1 has none."""

    def __str__(self) -> str:
        file, layers = self._file, _merged(self.layers)
        width = max(map(len, layers), default=0)
        unknown = ", ".join(f"{name} ({count})" for name, count in self.unknown.items())
        peak = f", {units.size(file.peak_bytes)} at the peak" if file.peak_bytes else ""
        lines = [
            f"{'training' if file.training else 'inference'} on {_text(file.mesh)} ranks: "
            f"{units.duration(file.compute_seconds)} of computing, "
            f"{units.duration(file.move_seconds)} of resharding, "
            f"{units.size(file.parameter_bytes)} of parameters a rank{peak}",
            *(f"  {name:{width}}  {strategy}" for name, strategy in layers.items()),
            *[f"replicated for lack of a rule: {unknown}"] * bool(unknown),
        ]
        return "\n".join(map(printable, lines))

    def save(self, path: files.FilePath) -> None:
        """Write it as JSON, for any module whose parameters have these names and shapes."""
        files.write(path, files.encode(self._file))

    @classmethod
    def load(cls, path: files.FilePath) -> ShardingPlan:
        return cls(plan_file.load(path))

    def apply(
        self, module: nn.Module, example_inputs: Any = None, mesh: DeviceMesh | None = None
    ) -> nn.Module:
        """Return a sharded copy of `module` with rank 0's parameters, and leave `module` as it is.

        All ranks call it. A plan from a file needs the mesh again. With `inputs="S0"`,
        `example_inputs` tell anew which inputs have no batch.

        In the copy, random numbers come from rank 0's generator. Attention is split by heads only
        if the ranks divide those of the keys. A custom `autograd.Function` must be called as
        `Name.apply`.
        """
        if (given := self._mesh if mesh is None else mesh) is None:
            raise UsageError("a plan from a file needs the mesh")
        on, file = mesh_of(given), self._file.for_module(module)
        if on.grid.sizes != file.mesh:
            raise UsageError(
                f"the plan is for {_text(file.mesh)} ranks, not {_text(on.grid.sizes)}"
            )
        if example_inputs is not None:
            whole = whole_inputs(example_inputs, on.group.size)
            file = msgspec.structs.replace(file, whole_inputs=whole)
        _require_equal(on, file, "plans")
        return shard(module, file, on)


def _text(mesh: tuple[int, ...]) -> str:
    return "x".join(map(str, mesh))


def _merged(layers: Mapping[str, str]) -> dict[str, str]:
    """Repeated layers with one strategy get one line, with a pattern that `pins` takes."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in layers}
    total, alike = Counter(patterns.values()), Counter((patterns[n], s) for n, s in layers.items())
    is_merged = {n: 1 < alike[patterns[n], s] == total[patterns[n]] for n, s in layers.items()}
    return {patterns[name] if is_merged[name] else name: each for name, each in layers.items()}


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
    optimizer_states: int = 2,
    accumulates: bool = False,
) -> ShardingPlan:
    """Find the cheapest sharding of `module` on a mesh. All its ranks call it.

    `example_inputs` are those of the largest whole batch: a tensor, a tuple, or a dict of keywords.
    With `inputs` or `outputs` "S0", each rank passes or gets only its share of the batch. `pins`
    gives layers a strategy. `memory_limit` bounds the bytes of a rank's tensors, given an optimizer
    that has `optimizer_states` for each parameter, and gradients that last through the next
    forward pass only if the loop `accumulates` them.

    With `outputs="S0"`, the gradients are those of the sum of the ranks' losses. An impossible
    `memory_limit` is an error that gives the smallest. Activation checkpointing is not foreseen,
    and saves more than predicted. With `rates`, nothing is measured, and moves have the prices of
    the group's topology. A mesh of three or more dimensions may miss the best plan.

    A layer has one of these strategies along each dimension:

    - data-parallel: the weight is whole on each rank, and the batch is split.
    - gather-on-use: the weight is sharded, and gathered in each step; under a memory limit perhaps
      again in backward.
    - column, row: the weight is split by its outputs, or by its inputs. An embedding's rows are its
      vocabulary.
    - replicated: the weight and the work are whole on each rank.
    - split: the weight is split along with an operand, as a scale may be.
    """
    on = mesh_of(mesh)
    if {inputs, outputs} - {"R", "S0"}:
        raise UsageError(f'inputs and outputs are "R" or "S0", not {inputs!r} and {outputs!r}')
    if optimizer_states < 0:
        raise UsageError(f"optimizer_states counts tensors, and cannot be {optimizer_states}")
    trace = Trace(module, example_inputs, on.grid, training, inputs, outputs)
    _require_equal(
        on,
        [(n.name, n.shape) for n in trace.nodes if n.name or n.parameter],
        "modules or example inputs",
    )
    prices = MovePrices.modelled(on, rates.move) if rates else MovePrices.measured(on)
    rates = rates or measure_rates(on, next((p.dtype for p in module.parameters()), torch.float32))
    setting = Setting(on.grid, rates, prices, training, optimizer_states, accumulates)
    layers = layers_of(trace)

    def answer() -> PlanFile:
        solution = search(
            trace, setting, Pins(pins or {}, layers, on.grid), memory_limit, on.overlaps
        )
        chosen = solution.choices
        return PlanFile(
            mesh=on.grid.sizes,
            training=training,
            inputs=inputs,
            outputs=outputs,
            whole_inputs=whole_inputs(example_inputs, on.group.size),
            compute_seconds=solution.compute,
            move_seconds=solution.moves,
            parameter_bytes=sum(
                most_elements(on.grid, node.shape, chosen[node].output) * node.itemsize
                for node in trace.parameters.values()
            ),
            peak_bytes=solution.peak,
            unknown=dict(trace.unknown),
            layers={
                name: ",".join(each.strategy(chosen[each.user], chosen[each.weight]))
                for name, each in layers.items()
            },
            parameters=_parameter_plans(trace, solution),
        )

    # One rank solves, as a time limit could end the others' searches elsewhere.
    reply: PlanFile | errors.Error | None = None
    try:
        reply = answer() if on.group.rank == 0 else None
    except errors.Error as error:
        reply = error
    if isinstance(reply := on.group.broadcast_object(reply), errors.Error):
        raise reply
    return ShardingPlan(reply, mesh)


def _parameter_plans(trace: Trace, solution: Solution) -> dict[str, ParameterPlan]:
    plans = {}
    for name, node in trace.parameters.items():
        axes, regathers = solution.values[node]
        placements = ",".join("R" if axis is None else f"S{axis}" for axis in axes)
        plans[name] = ParameterPlan(node.shape, placements, {}, regathers)
    for node in trace.nodes:
        if node.weight:
            plans[node.weight[0]].uses[node.name] = solution.values[node]
    return plans


def _require_equal(mesh: Mesh, value: object, what: str) -> None:
    digests = mesh.group.allgather_object(hashlib.blake2b(msgspec.json.encode(value)).digest())
    for rank in (rank for rank, digest in enumerate(digests) if digest != digests[0]):
        raise MismatchError(f"ranks 0 and {rank} have different {what}")
