"""Every format that plait reads or writes. A file is known by its content, never by its suffix."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from plait.errors import UsageError
from plait.formats import collective_file, files, nvidia_smi, schedule_file, topology_file
from plait.formats.msccl import algorithm, runtimes
from plait.formats.msccl.threadblocks import MSCCL, RCCL, Runtime
from plait.schedule import Schedule
from plait.schedule.collectives import Collective
from plait.topology import Topology


class Format(NamedTuple):
    """Its readers take the text and the file's stem."""

    what: str
    schedule: Callable[[str, str], Schedule] | None = None
    topology: Callable[[str, str], Topology] | None = None
    collective: Callable[[str, str], tuple[Collective, int]] | None = None


XML = Format("MSCCL's XML", runtimes.read_schedule)
NVIDIA_SMI = Format("nvidia-smi's table", topology=nvidia_smi.read_topology)
_BY_TAG = {
    schedule_file.FORMAT: Format("a schedule of plait's", schedule_file.read_schedule),
    topology_file.FORMAT: Format("a topology of plait's", topology=topology_file.decode),
    collective_file.FORMAT: Format(
        "a collective of plait's", collective=collective_file.read_collective
    ),
    "algorithm": Format(
        "an algorithm of msccl-tools", algorithm.read_schedule, algorithm.read_algorithms_topology
    ),
    "topology": Format("a topology of msccl-tools", topology=algorithm.read_topology),
    "collective": Format("a collective of msccl-tools", collective=algorithm.read_collective),
}

WRITERS: dict[str, Callable[[Schedule], bytes]] = {
    "plait": schedule_file.write,
    "msccl-json": algorithm.write,
}
RUNTIMES: dict[str, Runtime] = {"msccl-xml": MSCCL, "rccl-xml": RCCL}


def format_of(text: str) -> Format:
    start = text.lstrip()[:1]
    if start == "<":
        return XML
    if start != "{":
        if nvidia_smi.is_table(text):
            return NVIDIA_SMI
        raise UsageError("the file is neither a JSON object, XML, nor nvidia-smi's table")
    if (tag := files.tag_of(text)) not in _BY_TAG:
        found = f"says {tag[:40]!r}" if tag else "has neither"
        raise UsageError(f'expected a "format" or "msccl_type" that plait knows; the file {found}')
    return _BY_TAG[tag]
