"""The CPU quotas of this process's control group and of those above it, in cgroup v1 and v2."""

# Every `init` comes here, and pathlib loads slowly.
# ruff: noqa: PTH116, PTH118, PTH123, PTH207
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_PROCESS = "/proc/self"


class Quota(NamedTuple):
    group: int
    """The inode of the group's folder, which is the same in every container of a machine."""
    cores: float
    """The CPU seconds that all of the group's processes together may use in a second."""


def cpu_quotas() -> tuple[Quota, ...]:
    """Every quota that this process can see, the innermost first."""
    quotas = {}
    for folder in own_and_outer_groups():
        try:
            limit, period = map(int, _limit_and_period(folder))
            if limit > 0:
                quotas[os.stat(folder).st_ino] = limit / period
        except (OSError, ValueError, ZeroDivisionError):  # no controller here, or "max"
            continue
    return tuple(map(Quota._make, quotas.items()))


def cpu_limit() -> float:
    """The tightest quota, in cores; infinite if there is none."""
    return min((quota.cores for quota in cpu_quotas()), default=math.inf)


def read_if_there(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _limit_and_period(folder: str) -> list[str]:
    return read_if_there(f"{folder}/cpu.max").split() or [
        read_if_there(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]


def own_and_outer_groups() -> Iterator[str]:
    paths = {}  # by the type of file system
    for line in read_if_there(f"{_PROCESS}/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if "cpu" in controllers.split(","):
            paths["cgroup"] = path
        elif path and not controllers:
            paths["cgroup2"] = path
    for kind, root, mount_point in _cpu_mounts():
        if kind in paths and (names := _names_below(mount_point, root, paths[kind])) is not None:
            for depth in range(len(names), -1, -1):
                yield os.path.join(mount_point, *names[:depth])


def _cpu_mounts() -> Iterator[tuple[str, str, str]]:
    """The type, top group and place of each mount that may have the CPU controller."""
    for line in read_if_there(f"{_PROCESS}/mountinfo").split("\n"):
        mount, _, source = line.partition(" - ")
        kind, options = source.partition(" ")[0], source.rpartition(" ")[2].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            yield kind, root, mount_point


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _names_below(mount_point: str, root: str, path: str) -> list[str] | None:
    """The folders that lead from a mount of the group `root` to the group `path`, if any do."""
    top, own = ([name for name in each.split("/") if name] for each in (root, path))
    if own[: len(top)] == top and ".." not in own[len(top) :]:
        return own[len(top) :]
    if set(top) != {".."}:
        return None
    # The mount shows more than the cgroup namespace does, which hides the names in between.
    import glob

    pattern = os.path.join(*["*"] * len(top), *map(glob.escape, own), "cgroup.procs")
    for members in glob.iglob(pattern, root_dir=mount_point):
        if str(os.getpid()) in read_if_there(f"{mount_point}/{members}").split():
            return members.split("/")[:-1]
    return None
