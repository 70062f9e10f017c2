"""Makes the sharded copy of a module, and gathers it again to save it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from plait.errors import UsageError
from plait.sharding import Layout, reshard
from plait.torch.autosharding.moves import Mesh
from plait.torch.autosharding.plan_file import ParameterPlan, PlanFile
from plait.torch.autosharding.sharded import Sharding, wrap_method
from plait.torch.dtensor import as_dtensor


def copy_with(module: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """A deep copy, which has these tensors for those with their ids."""
    return copy.deepcopy(module, dict(replacements))


def shard(module: nn.Module, plan: PlanFile, mesh: Mesh) -> nn.Module:
    """The first rank's values count. Those that it has on the meta device are initialized."""
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    if any(isinstance(each, DTensor) for each in parameters.values()):
        raise UsageError("the module is sharded already")
    group, first, originals = mesh.group, mesh.ranks[0], parameters | buffers
    on_meta = [name for name, each in originals.items() if each.is_meta]
    absent = set(group.broadcast_object(on_meta, root=first))
    made: dict[str, Any] = {
        name: _parameter(each, plan.parameters[name], mesh) for name, each in parameters.items()
    }
    made |= {name: _unset(each.shape, each.dtype) for name, each in buffers.items()}
    sharded = copy_with(module, {id(originals[name]): each for name, each in made.items()})
    sharding = Sharding(sharded, plan, mesh)
    wrap_method(sharded, "save_pretrained", _save_pretrained, sharded, mesh)
    if absent:
        _initialize(sharded, sharding, absent)
    for name in (name for name in originals if name not in absent):
        given = originals[name].detach() if group.rank == first else None
        if name in buffers:
            group.broadcast(made[name] if given is None else made[name].copy_(given), root=first)
        else:
            target, local = _layout(made[name], mesh), made[name]._local_tensor.detach()
            reshard(group, given, made[name].shape, Layout(1, "R", [first]), target, out=local)
    return sharded


def _unset(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """What nothing initializes must not pass for a value."""
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")


def _parameter(whole: Tensor, plan: ParameterPlan, mesh: Mesh) -> nn.Parameter:
    axes, grid = plan.axes(), mesh.grid
    shape = grid.local_shape(whole.shape, grid.sharded(whole.shape, axes), mesh.mover.place)
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    spread = as_dtensor(_unset(shape, whole.dtype), mesh.device_mesh, placements, whole.shape)
    return nn.Parameter(spread, whole.requires_grad)


def _layout(tensor: DTensor, mesh: Mesh) -> Layout:
    return Layout(mesh.grid.sizes, tensor.placements, mesh.ranks)


def _initialize(module: nn.Module, sharding: Sharding, absent: set[str]) -> None:
    """By the module's own code, for which one parameter at a time is whole."""
    versions = {name: buffer._version for name, buffer in module.named_buffers()}
    unset = dict(module.named_buffers())
    with torch.no_grad(), sharding.agreed(module, ((), {}), False), sharding.running(module, "", 1):
        if callable(initialize := getattr(module, "initialize_weights", None)):  # Transformers'
            for each in module.modules():
                vars(each).pop("_is_hf_initialized", None)
            initialize()
        else:
            module.apply(_reset)
    saved = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        is_unset = buffer is unset.get(name) and buffer._version == versions[name]
        if is_unset and name in absent and name not in saved:
            raise UsageError(
                f"the buffer {name!r} is on the meta device, and neither reset_parameters nor a "
                "checkpoint would give it a value"
            )


def _reset(module: Any) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, name):
            getattr(module, name)()


def _save_pretrained(
    module: nn.Module, mesh: Mesh, save: Callable[..., Any], /, *args: Any, **options: Any
) -> None:
    """All ranks call it, and return once rank 0 has written the whole model."""
    group, gathered = mesh.group, {}
    ranks = mesh.device_mesh.mesh.flatten().tolist()
    if 0 not in ranks:
        raise UsageError("Transformers saves on rank 0 alone, which is not in this model's mesh")
    writer = mesh.ranks[ranks.index(0)]
    state = dict(options.pop("state_dict", None) or module.state_dict(keep_vars=True))
    for name, value in state.items():
        if isinstance(value, DTensor):
            if id(value) not in gathered:  # tied weights stay one tensor
                local, target = value._local_tensor.detach(), Layout(1, "R", [writer])
                whole = reshard(group, local, value.shape, _layout(value, mesh), target)
                gathered[id(value)] = value, whole
            state[name] = gathered[id(value)][1]
    failure = None
    try:
        if group.rank == writer:
            save(*args, state_dict=state, **options)
    except Exception as error:
        failure = repr(error)
        raise
    finally:
        failure = group.broadcast_object(failure, root=writer)
    if failure:
        raise UsageError(f"rank 0 could not save the model: {failure}")
