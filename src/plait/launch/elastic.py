"""`join`. The rest of growing is in `newcomer` and `growing`, which are loaded on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from plait.errors import UsageError
from plait.launch import bulletin
from plait.launch.launchers import text
from plait.runtime.settings import Settings, resolve

if TYPE_CHECKING:
    from datetime import timedelta

    from plait.runtime.group import Group


def join(address: str, *, timeout: float | timedelta | None = None, **settings: Any) -> Group:
    """Enter a running job as one of its last ranks, once its members call `Group.grow`.

    `address` is any member's `Group.address`, and `timeout` bounds this wait alone. `settings` are
    those of `init`; where ranks must agree and this process sets nothing, it takes the job's.

    Raises `Timeout` if it is not admitted in time, `PeerError` if that member has ended, and
    `MismatchError` for a wrong key or a setting that differs.
    """
    from plait.launch.newcomer import Newcomer

    if not isinstance(address, str):
        raise UsageError(f"join: expected a member's `address`, which is a string, not {address!r}")
    patience = resolve({"timeout": timeout}).timeout
    return able_to_grow(Newcomer(resolve(settings), patience).join([address.strip()]))


def rejoin(settings: Settings) -> Group | None:
    """The first `init` of a rank that `plait run` has started again joins the job, if that runs."""
    global _has_asked
    if text(bulletin.RESPAWNS) in ("", "0") or not bulletin.is_kept() or _has_asked:
        return None
    from plait.launch import newcomer

    group = newcomer.rejoin(settings)
    _has_asked = True
    return group and able_to_grow(group)


_has_asked = False


def able_to_grow(group: Group) -> Group:
    """Takes the first group of an endpoint."""
    group._job.grow = _grow
    if bulletin.is_kept():
        bulletin.post([peer.door or group.address for peer in group._job.peers])
    return group


def _grow(group: Group, wanted: int, timeout: float) -> Group:
    from plait.launch import growing

    return able_to_grow(growing.grow(group, wanted, timeout))
