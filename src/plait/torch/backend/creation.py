"""Forming the group that `init_process_group`, `new_group` or `process_group` asks for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from _plait_torch import NAME, patches
from plait.errors import Error, UsageError
from plait.launch import init
from plait.torch.backend import buffers, standalone
from plait.torch.backend.backend import Backend
from plait.torch.backend.errors import for_torch
from plait.torch.backend.process_group import (
    ProcessGroup,
    adopt,
    adopt_finished,
    states,
    wants_flight_recorder,
)
from plait.utils import logs


def create(options: Any, name: str) -> Backend | ProcessGroup:
    """What torch asks of a backend's creator."""
    if isinstance(made := getattr(options, "process_group", None), ProcessGroup):
        return made.backend  # a mixed group names it for two devices
    try:
        if getattr(options, "enable_reconfigure", False):
            raise UsageError("plait has no `reconfigure`: use shrink_group, or make a new group")
        ranks, world = options.global_ranks_in_group, dist.group.WORLD
        if ranks and isinstance(world, ProcessGroup) and not world.group._job.is_inherited:
            backend = world.backend.related(world.group.subgroup(ranks), name)
            backend.set_timeout(options.timeout)
        else:
            place = options.group_rank, options.group_size
            backend = _meet(options.store, *place, options.timeout, name)
    except Error as error:
        raise for_torch(error) from None
    if name != NAME:
        logs.info("group %s runs on plait, in Gloo's place", options.group_id)
    backend.options.global_ranks_in_group = ranks
    backend.options.group_name = options.group_id
    if made is None:
        return _standalone(backend, options.store, options.group_id)
    _patch_torch()
    adopt(made, backend)
    return backend


def process_group(
    store: dist.Store,
    rank: int,
    size: int,
    *,
    timeout: timedelta = dist.constants.default_pg_timeout,
    name: str = "",
) -> dist.ProcessGroup:
    """Meet the other ranks in `store`, and return a process group that torch keeps no record of.

    It needs no default group, and each call needs a store, or a prefix, of its own. Close it with
    `shutdown`, or break it with `abort`.
    """
    try:
        backend = _meet(store, rank, size, timeout, NAME)
    except Error as error:
        raise for_torch(error) from None
    group: dist.ProcessGroup
    if patches.has_python_backends():
        _patch_torch()
        adopt(group := dist.ProcessGroup(store, rank, size), backend)
    else:
        group = _standalone(backend, store, name)
    for device in dist.Backend.backend_capability[NAME]:
        group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)  # type: ignore[arg-type]
    group._set_group_name(name)  # type: ignore[arg-type]
    return group


def _meet(store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> Backend:
    interface = None
    if name == "gloo" and not os.environ.get("PLAIT_INTERFACE"):
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    group = init(store=store, rank=rank, size=size, timeout=timeout, interface=interface)
    accelerators = group.allreduce(np.array([torch.accelerator.device_count()]), op="max")
    backend = Backend(group, name, has_accelerator=bool(accelerators[0]))
    backend.set_timeout(timeout)
    return backend


def _standalone(backend: Backend, store: dist.Store, name: str) -> ProcessGroup:
    _patch_torch()
    if wants_flight_recorder():
        message = "the flight recorder has entries for plait's calls only from torch 2.14"
        warnings.warn(message, stacklevel=1)
    return standalone.StandaloneGroup(backend, store, name)


def _patch_torch() -> None:
    patches.wrap_ddp(buffers.make_reducer, buffers.rebuild_buckets)
    if patches.has_python_backends():
        patches.wrap_for_backend(_attach_hook, _make_shrunk)
    else:
        patches.stand_in_for_backend(standalone.register_group)


def _attach_hook(attach: Callable[..., Any], pg: dist.ProcessGroup) -> Any:
    if isinstance(pg, ProcessGroup):
        states[id(pg)].allow_direct_calls(False)
    return attach(pg)


def _make_shrunk(make: Callable[..., dist.ProcessGroup], *args: Any, **kwargs: Any) -> Any:
    return adopt_finished(make(*args, **kwargs))
