"""How much more memory this process can take before the kernel kills something."""

import re
import sys
from collections.abc import Iterator

from plait.runtime.cgroups import own_and_outer_groups, read_if_there


def free_bytes() -> int:
    """The least that the machine and any control group allow. Cached files count as free."""
    return max(0, min(_allowances(), default=sys.maxsize))


def _allowances() -> Iterator[int]:
    machine = _figures("/proc/meminfo")
    if "MemAvailable" in machine:
        yield 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0))
    for folder in own_and_outer_groups():
        if (limit := read_if_there(f"{folder}/memory.max").strip()).isdigit():
            used = _figures(f"{folder}/memory.stat")
            yield int(limit) - used.get("anon", 0) - used.get("shmem", 0)
    v1 = _figures("/sys/fs/cgroup/memory/memory.stat")  # in a container, its own group
    if "hierarchical_memory_limit" in v1:
        yield v1["hierarchical_memory_limit"] - v1.get("total_rss", 0) - v1.get("total_shmem", 0)


def _figures(path: str) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"(?m)^(\w+):? +(\d+)", read_if_there(path))
    }
