"""Forming the group that `init_process_group` or `new_group` asks for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from _plait_torch import patches
from plait.errors import Error, UsageError
from plait.launch import init
from plait.runtime.group import Group
from plait.torch.backend.errors import for_torch
from plait.torch.backend.process_group import ProcessGroup


def create(options: Any) -> ProcessGroup:
    try:
        _refuse_other_devices()
        patches.before_first_group()
        made = ProcessGroup(_form(options), options.store, options.group_id)
        made.set_timeout(options.timeout)
    except Error as error:
        raise for_torch(error) from None
    return made


def _form(options: Any) -> Group:
    world = dist.group.WORLD
    if options.global_ranks_in_group and isinstance(world, ProcessGroup):
        return world.group.subgroup(options.global_ranks_in_group)
    return init(
        store=options.store,
        rank=options.group_rank,
        size=options.group_size,
        timeout=options.timeout,
    )


def _refuse_other_devices() -> None:
    """Torch would let plait's group replace the whole mixed group, and say nothing."""
    if (requested := patches.requested_backend.get()) is None:
        raise UsageError("a plait process group must come from init_process_group or new_group")
    config = dist.BackendConfig(dist.Backend(requested))
    if set(config.get_device_backend_map()) != {"cpu"}:
        raise UsageError(
            f'the backend "{config}" cannot be made: plait serves the CPU only, and torch cannot '
            "put it in one group with another backend. Make two groups, as in "
            'init_process_group("nccl") and then cpu_group = new_group(backend="plait")'
        )
