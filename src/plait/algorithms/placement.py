"""Which ranks share a host, for the algorithms that care."""

from collections.abc import Sequence
from functools import lru_cache


@lru_cache(maxsize=16)
def members_of(hosts: tuple[int, ...]) -> Sequence[Sequence[int]]:
    """The ranks of each host. Hosts count from 0, in the order of their first ranks."""
    members: list[list[int]] = [[] for _ in range(max(hosts) + 1)]
    for rank, host in enumerate(hosts):
        members[host].append(rank)
    return members


@lru_cache(maxsize=16)
def is_even(hosts: tuple[int, ...]) -> bool:
    """Whether every host has the same number of ranks, and they are consecutive."""
    per_host = hosts.count(0)
    return len(hosts) % per_host == 0 and all(h == r // per_host for r, h in enumerate(hosts))
