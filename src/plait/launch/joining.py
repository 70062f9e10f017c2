"""`init`. Its machinery is in `applicant`, which `import plait` does not load."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from plait.settings import Settings, resolve

if TYPE_CHECKING:
    from datetime import timedelta

    from plait.group import Group
    from plait.launch.store import Store


def init(
    *,
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    transport: Literal["auto", "tcp"] | None = None,
    peer_memory: Literal["auto", "off"] | None = None,
    slice_bytes: int | None = None,
    topology: str | os.PathLike[str] | None = None,
    schedules: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    interface: str | None = None,
    timeout: float | timedelta | None = None,
    secret: str | None = None,
    log: str | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> Group:
    """Join the job's other ranks and return the group of all. Alone, return a group of one.

    `rank` and `size` default to RANK and WORLD_SIZE. The ranks meet in `store`, which is anything
    like a `torch.distributed.Store`, or else at MASTER_ADDR and MASTER_PORT. The other arguments
    are settings, and each defaults to its environment variable: `timeout` to PLAIT_TIMEOUT.

    Raises `UsageError` for a bad argument or environment, `Timeout` if a rank does not join,
    `PeerError` if one leaves, and `MismatchError` if two claim one rank or their settings differ.
    """
    arguments = locals()
    settings = resolve({name: arguments[name] for name in Settings._fields})
    from plait.launch.applicant import join

    return join(settings, store, rank, size)
