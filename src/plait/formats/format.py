"""What a module says of each format that it reads or writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from plait.schedule import Schedule
from plait.schedule.collectives import Collective
from plait.topology import Topology
from plait.topology.options import Options


class Format(NamedTuple):
    """Its readers take the text and the file's stem."""

    what: str
    tag: str = ""
    """Of a JSON file: its "format" or "msccl_type"."""
    matches: Callable[[str], bool] | None = None
    """Whether a text that is not JSON is of this format."""
    schedule: Callable[[str, str], Schedule] | None = None
    topology: Callable[[str, str], Topology] | None = None
    topology_with_options: Callable[[str, str, Options], Topology] | None = None
    collective: Callable[[str, str], tuple[Collective, int]] | None = None
    writer: tuple[str, Callable[[Schedule], bytes]] | None = None
    """Its name in `--to`, and what writes a schedule in it."""
