"""Reads schedules, topologies and collectives from files of any format."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from plait import algorithms
from plait.errors import UsageError
from plait.formats import files, limits, nvidia_smi, registry
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES, Collective
from plait.topology import Topology, named
from plait.topology.options import Options, split_options


def load_schedule(path: files.FilePath) -> Schedule:
    """Read and verify a schedule, which takes the file's stem as its name.

    Raises `UsageError` if the file cannot be read, and `ScheduleError` if the schedule is wrong.

    XML has no root, so the data is followed to it. With coll="custom", its name must begin as
    msccl-tools writes it, like "Gather(n=4,root=1)".
    """
    with files.blaming(path):
        kind = registry.format_of(text := files.read(path))
        if kind.schedule is None:
            raise UsageError(f"expected a schedule, but the file is {kind.what}")
        with limits.work_for(text):
            schedule = kind.schedule(text, _stem(path))
            _ = schedule.proof
    return schedule


def load_schedules(paths: Iterable[files.FilePath]) -> tuple[Schedule, ...]:
    """Those of each file, and of each folder's .json and .xml files, by name."""
    found: dict[Path, Schedule] = {}
    for path in map(Path, filter(None, paths)):
        inside = [f for f in sorted(path.glob("[!.]*")) if f.suffix.lower() in (".json", ".xml")]
        if path.is_dir() and not inside:
            with files.blaming(path):
                raise UsageError("the folder has no .json file, nor any .xml")
        found |= {file.resolve(): load_schedule(file) for file in inside or [path]}
    calls = Counter((s.name, s.collective, s.size, s.root) for s in found.values())
    for (name, collective, _, _), count in calls.items():
        if collective not in COLLECTIVES:
            continue
        built_in = algorithms.names(collective) + algorithms.names(collective, by_host=True)
        if count > 1 or name.removeprefix("laid_") in built_in:
            raise UsageError(f"another {collective} algorithm is named {name!r}; rename the file")
    return tuple(found.values())


def holds_schedule(path: files.FilePath) -> bool:
    with files.blaming(path):
        return registry.format_of(files.read(_split(path)[0])).schedule is not None


def load_topology(source: files.FilePath) -> Topology:
    """A named topology, such as "dgx1", or the one in a file. Raises `UsageError` if it is bad.

    Files may be in UTF-8, UTF-16 or UTF-32. Some take `:key=value` endings:

    - NCCL's XML: `:boxes=` joins copies of the box, the nth network port of each on the nth rail.
      `:link=` is a port's bandwidth, and `:nvlink=` that of one NVLink or xGMI link. The short
      files that clouds give for NCCL_TOPO_FILE have no NVLinks, and only their PCIe tree is read.
    - Slurm's: `:nodes=` lists the job's in the order of their ranks, by default all by name.
      `:ranks_per_host=` share a node's link, and nothing limits them within it. `:link=` is from a
      node to its switch, by default 100 Gbit/s. `:uplink=` is from a switch to each one above it,
      by default not oversubscribed. If every switch has a LinkSpeed, links are in that proportion,
      and `:link=` is that of the slowest nodes.
    - Both: `:latency=` is each link's, by default 1 µs.
    """
    if isinstance(source, str) and named.is_name(source):
        return Topology.named(source)
    with files.blaming(source):
        path, wiring, options = _split(source)
        if not path.exists():
            raise UsageError(f"no such file, nor a name like {', '.join(named.NAMES)}")
        kind = registry.format_of(text := files.read(path))
        if kind.topology_with_options and not wiring:
            topology = kind.topology_with_options(text, _stem(path), options)
            topology.check_connected()
            return topology
        options.allow()
        if kind is nvidia_smi.TABLE:
            return nvidia_smi.read_topology(text, _stem(path), wiring)
        if kind.topology is None or wiring:
            expected = nvidia_smi.TABLE.what if wiring else "a topology"
            raise UsageError(f"expected {expected}, but the file is {kind.what}")
        topology = kind.topology(text, _stem(path))
        topology.check_connected()
        return topology


def _stem(path: files.FilePath) -> str:
    """A file's name need not be Unicode, but what is named after it must be."""
    return os.fsencode(Path(path).stem).decode(errors="replace")


def _split(source: files.FilePath) -> tuple[Path, str, Options]:
    """A file, and what follows its name: a wiring of nvidia-smi's table, and options."""
    name, options = split_options(os.fspath(source))
    if name != os.fspath(source) and Path(source).is_file():
        return Path(source), "", Options({})
    path, _, wiring = name.rpartition(":")
    if path and wiring in nvidia_smi.WIRINGS:
        return Path(path), wiring, options
    return Path(name), "", options


def load_collective(path: files.FilePath) -> tuple[Collective, int]:
    """The collective that a file defines, and its root."""
    with files.blaming(path):
        kind = registry.format_of(text := files.read(path))
        if kind.collective is None:
            raise UsageError(f"expected a collective, but the file is {kind.what}")
        return kind.collective(text, _stem(path))
