"""Tells torch that the backend "plait" exists.

Every `import torch` runs `register`, so this package imports nothing of plait's, which loads only
when a group asks for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

NAME = "plait"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    try:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        barrier = _also_for_plait(dist.monitored_barrier)
        dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = barrier
    except Exception as error:  # it would make `import torch` fail
        import logging

        logging.getLogger(NAME).warning("cannot register with this release of torch: %r", error)


def _create(options: Any, _backend_options: object) -> Any:
    from plait.torch.creation import create

    return create(options)


class _Plugins(dict[str, Any]):
    """Torch gives a group such as "cpu:gloo" no default backend if `keys` shows any plugin.

    Its name is then "undefined". Installing plait must not change the groups of other backends.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def _also_for_plait(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own function refuses every backend that is not named "gloo"."""

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        import torch.distributed as dist

        chosen: Any = dist.group.WORLD if group is None else group
        if type(chosen).__module__.startswith(f"{NAME}."):
            return chosen.monitored_barrier(timeout, wait_all_ranks)
        return original(group, timeout, wait_all_ranks)

    return monitored_barrier
