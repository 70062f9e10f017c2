"""Tells torch that the backend "plait" exists, and with PLAIT_REPLACE=gloo puts it in Gloo's place.

Every `import torch` runs `register`, so this package imports nothing of plait's, which loads only
when a group asks for it.
"""

from __future__ import annotations

import functools
import os
import pkgutil
from typing import Any

from _plait_torch import patches

NAME = "plait"
REPLACEABLE = ("gloo", "mpi4py")
"""What PLAIT_REPLACE may list."""

_CREATOR = "plait.torch.backend.creation:create"


def replaced(listed: str) -> set[str]:
    """The libraries in a value of PLAIT_REPLACE."""
    names = {name.strip().lower() for name in listed.split(",")} - {""}
    if not names.issubset(REPLACEABLE):
        raise ValueError(f"cannot replace {listed!r}: expected {' or '.join(REPLACEABLE)}")
    return names


def register() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    if NAME not in dist.Backend.backend_list:
        accelerator = torch.accelerator.current_accelerator()
        devices = list(dict.fromkeys(["cpu", "cuda", accelerator.type if accelerator else "cpu"]))
        try:
            patches.before_registration(NAME)
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
        except Exception as error:  # it would make `import torch` fail
            import logging

            logging.getLogger(NAME).warning("cannot register with this torch: %r", error)
    try:
        asked = replaced(os.environ.get("PLAIT_REPLACE", ""))
    except ValueError as error:
        raise ValueError(f"PLAIT_REPLACE: {error}") from None
    if "gloo" in asked:
        patches.replace_gloo(NAME, _create_as_gloo)


def _create(options: Any, _backend_options: object, name: str = NAME) -> Any:
    return pkgutil.resolve_name(_CREATOR)(options, patches.name_asked_for.get() or name)


_create_as_gloo = functools.partial(_create, name="gloo")
