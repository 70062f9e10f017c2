"""A barrier at which rank 0 names the absent. It uses messages, so a failure breaks nothing.

The errors have Gloo's wording, which programs match.
"""

from __future__ import annotations

import contextlib
import time

import numpy as np

from plait import errors
from plait.runtime.group import Group
from plait.torch.backend.errors import PeerError, Timeout

_FIRST_TAG = 1 << 31  # torch's own tags are below it
_GLANCE_SECONDS = 1e-3


def run(group: Group, number: int, seconds: float | None, wait_all_ranks: bool) -> None:
    """`number` counts the group's monitored barriers. None for `seconds` is the group's timeout."""
    tag = _FIRST_TAG + number % _FIRST_TAG
    if group.rank == 0:
        _monitor(group, tag, seconds, wait_all_ranks)
    else:
        _report(group, tag)


def _monitor(group: Group, tag: int, seconds: float | None, wait_all_ranks: bool) -> None:
    start = time.monotonic()
    absent = np.zeros(group.size, bool)
    causes: list[errors.Error] = []
    for rank in range(1, group.size):
        spent = time.monotonic() - start
        left = None if seconds is None else max(_GLANCE_SECONDS, seconds - spent)
        try:
            group.recv(np.empty(0, bool), rank, tag=tag, timeout=left)
        except (errors.Timeout, errors.PeerError) as error:
            absent[rank] = True
            causes.append(error)
            if not wait_all_ranks:
                break
            seconds = seconds or spent
    absent[0] = seconds == 0
    for rank in range(1, group.size):
        with contextlib.suppress(errors.PeerError):
            group.send(absent, rank, tag=tag)

    waited = f"{1e3 * (time.monotonic() - start):.0f} ms"
    if absent[0]:
        raise Timeout(f"Rank 0 timed out in monitoredBarrier after {waited}", [0])
    if causes:
        ranks = np.flatnonzero(absent).tolist()
        names = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, ranks))}"
        kind = Timeout if isinstance(causes[0], errors.Timeout) else PeerError
        raise kind(f"{names} failed to pass monitoredBarrier in {waited}: {causes[0]}", ranks)


def _report(group: Group, tag: int) -> None:
    failure = (
        f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
        "waiting for send/recv from rank 0"
    )
    absent = np.zeros(group.size, bool)
    try:
        group.send(absent[:0], 0, tag=tag)
        group.recv(absent, 0, tag=tag)
    except (errors.Timeout, errors.PeerError) as error:
        kind = Timeout if isinstance(error, errors.Timeout) else PeerError
        raise kind(f"{failure}: {error}", error.ranks) from None
    if ranks := np.flatnonzero(absent).tolist():
        raise Timeout(f"{failure}: it gave up on ranks {ranks}", ranks)
