"""plait in PyTorch. The backend needs no import: `init_process_group("plait")` is enough."""

from __future__ import annotations

from typing import TYPE_CHECKING

import _plait_torch
from plait.errors import UsageError
from plait.runtime.group import Group
from plait.utils import lazy
from plait.utils.extras import how_to_install

try:
    import torch.distributed as dist
except ImportError as error:
    raise ImportError(f"plait.torch needs PyTorch: {how_to_install('torch', 'torch')}") from error

from plait.torch._adasum.calls import AdasumState, adasum, adasum_hook
from plait.torch._adasum.frameworks import use_adasum
from plait.torch._adasum.optimizer import AdasumOptimizer
from plait.torch.backend.creation import process_group
from plait.torch.backend.process_group import ProcessGroup
from plait.torch.shared_tensors import empty

if TYPE_CHECKING:
    from plait.torch.autosharding.plan import ShardingPlan, autoshard
    from plait.torch.dtensor import redistribute

__all__ = [
    "AdasumOptimizer",
    "AdasumState",
    "ShardingPlan",
    "adasum",
    "adasum_hook",
    "autoshard",
    "empty",
    "group",
    "process_group",
    "redistribute",
    "use_adasum",
]

if not TYPE_CHECKING:  # the backend imports this package, and must not pay for the tracer
    __getattr__ = lazy.loader(
        __name__,
        {
            "redistribute": "dtensor",
            "autoshard": "autosharding.plan",
            "ShardingPlan": "autosharding.plan",
        },
    )

_plait_torch.register()  # for where TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from doing it


def group(process_group: dist.ProcessGroup | None = None) -> Group:
    """Return the `Group` behind a process group, by default behind torch's default one.

    The two share one order of collectives, and `destroy_process_group` closes both.
    """
    chosen = dist.group.WORLD if process_group is None else process_group
    if isinstance(chosen, ProcessGroup) and chosen.is_plait:
        return chosen.group
    if chosen is None:
        raise UsageError('there is no process group yet: call init_process_group("plait") first')
    if not isinstance(chosen, dist.ProcessGroup):
        raise UsageError(f"expected a process group that has this rank in it, not {chosen!r}")
    raise UsageError(
        f'the process group runs on {chosen.name()}; make one with new_group(backend="plait")'
    )
