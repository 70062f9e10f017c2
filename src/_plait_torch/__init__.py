"""Tells torch that the backend "plait" exists.

Every `import torch` runs `register`, so this package imports nothing of plait's, which loads only
when a group asks for it.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from _plait_torch import patches

NAME = "plait"
_CREATOR = "plait.torch.backend.creation:create"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    try:
        patches.before_registration(NAME)  # first, so that the backend never runs without them
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    except Exception as error:  # it would make `import torch` fail
        import logging

        logging.getLogger(NAME).warning("cannot register with this release of torch: %r", error)


def _create(options: Any, _backend_options: object) -> Any:
    return pkgutil.resolve_name(_CREATOR)(options)
