"""A plan as it is saved."""

from __future__ import annotations

import re
from typing import Annotated, Literal

import msgspec
from torch import nn

from plait.errors import UsageError
from plait.formats import files
from plait.sharding import Replicate, Shard
from plait.sharding.layout import Shape
from plait.sharding.placements import placement_of
from plait.torch.autosharding.choices import BATCH, REPLICATED, Strategy
from plait.torch.autosharding.rules import PLANNED
from plait.torch.autosharding.signatures import COLUMN, ROW

FORMAT, VERSION = "plait-sharding", 2

Edge = Literal["R", "S0"]
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class ParameterPlan(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    shape: Shape
    """Of the whole parameter."""
    placements: str
    """One for each dimension of the mesh, as in "S0,R"."""
    uses: dict[str, Strategy] = {}
    """What each dimension of the mesh splits, by the name of the operator."""
    regathers: bool = False
    """Whether backward gathers it again, so that it need not be kept."""

    def axes(self) -> list[int | None]:
        """The one that each dimension of the mesh shards."""
        placements = [placement_of(text) for text in self.placements.split(",")]
        valid = [Replicate(), *map(Shard, range(len(self.shape)))]
        if not all(each in valid for each in placements):
            raise UsageError(f"a parameter of shape {self.shape} cannot be {self.placements}")
        return [each.dim if isinstance(each, Shard) else None for each in placements]


class _Common(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What `autoshard` was asked, and what it predicts for one step on one rank."""

    format: str = FORMAT
    version: int = VERSION
    training: bool
    inputs: Edge
    outputs: Edge
    compute_seconds: float
    move_seconds: float
    parameter_bytes: int
    unknown: dict[str, int]
    """How often each operator without a rule occurs."""
    layers: dict[str, str]
    """Each layer's strategy."""


class PlanFile(_Common, kw_only=True):
    mesh: tuple[_Positive, ...]
    peak_bytes: int | None
    whole_inputs: list[str]
    """Those that have no batch to split."""
    parameters: dict[str, ParameterPlan]

    def __post_init__(self) -> None:
        for name, each in self.parameters.items():
            if {len(each.axes()), *map(len, each.uses.values())} != {len(self.mesh)}:
                raise UsageError(f"{name!r} needs one entry for each dimension of the mesh")

    def for_module(self, module: nn.Module) -> PlanFile:
        shapes = {name: tuple(each.shape) for name, each in module.named_parameters()}
        planned = {name: each.shape for name, each in self.parameters.items()}
        for name in (name for name in shapes | planned if shapes.get(name) != planned.get(name)):
            raise UsageError(
                f"the plan is for another module: {name!r} has the shape {planned.get(name)} "
                f"there, and {shapes.get(name)} here"
            )
        return self


class PlanFile1(_Common, kw_only=True):
    """It names parameters as `torch.export` does, so only a module tells which are meant.

    Of its `choices` for the nodes of a graph, only the parameters' placements apply.
    """

    ranks: _Positive
    trace: str
    choices: dict[str, str]

    @property
    def mesh(self) -> tuple[int, ...]:
        return (self.ranks,)

    @property
    def peak_bytes(self) -> None:
        return None

    def for_module(self, module: nn.Module) -> PlanFile:
        names = list(module.named_parameters(remove_duplicate=False))
        parameters = {}
        # The choices begin with the parameters, in order. A name that is taken gets a number.
        choices = iter(self.choices.items())
        for name, parameter in module.named_parameters():
            exported = "p_" + re.sub("[^a-zA-Z0-9]", "_", name.removeprefix("self_")).lower()
            key, stored = next(choices, ("", ""))
            if not re.fullmatch(rf"{exported}(_\d+)?", key):
                raise UsageError(f"the plan is for another module: it lacks {name!r}")
            own = [alias for alias, each in names if each is parameter]
            layers = (self.layers.get(alias.rpartition(".")[0] or alias) for alias in own)
            strategy = next(filter(None, layers), REPLICATED)
            label = strategy if strategy in (COLUMN, ROW, REPLICATED) else BATCH
            uses: dict[str, Strategy] = dict.fromkeys(PLANNED, (label,))
            parameters[name] = ParameterPlan(tuple(parameter.shape), stored, uses)
        common = {name: getattr(self, name) for name in _Common.__struct_fields__}
        common["version"] = VERSION
        return PlanFile(
            **common, mesh=self.mesh, peak_bytes=None, whole_inputs=[], parameters=parameters
        )


class _Version(msgspec.Struct):
    version: int


def load(path: files.FilePath) -> PlanFile | PlanFile1:
    with files.blaming(path):
        if files.tag_of(text := files.read(path)) != FORMAT:
            raise UsageError(f'expected "format": "{FORMAT}"')
        if files.decode(text, FORMAT, _Version, VERSION).version == 1:
            return files.parse(text, PlanFile1)
        return files.parse(text, PlanFile)
