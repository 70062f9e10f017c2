"""Options that several commands have."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from plait.formats.saving import TARGETS
from plait.launch.addresses import LOOPBACK
from plait.runtime import network
from plait.runtime.hosts import PeerInfo
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology, too_limited_to_share
from plait.topology import Topology
from plait.topology.printable import printable, printable_json

Root = Annotated[int | None, typer.Option(min=0, metavar="RANK", help="Of a rooted collective.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON only.")]
Picture = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw it in this file.")
]
Bytes = Annotated[
    str, typer.Option("--bytes", metavar="SIZE", help="The whole vector, such as 8M.")
]
Ranks = Annotated[
    int | None,
    typer.Option(
        "--ranks",
        "-n",
        min=1,
        max=4096,
        metavar="N",
        help="Ranks on this machine, where nothing else says how many.",
    ),
]
Target = Annotated[
    str, typer.Option("--to", metavar="FORMAT", help=f"One of {', '.join(TARGETS)}.")
]
SameRoot = Annotated[
    bool, typer.Option("--same-root", help="XML: the job's calls all have the schedule's root.")
]
TopologyName = Annotated[
    str | None,
    typer.Option(
        "--topology",
        metavar="NAME|FILE",
        help="A link table or another file; or a name, such as dgx1, rails:4x8 or cluster:16x8.",
    ),
]


def local_job(ranks: int, settings: Settings) -> tuple[Topology, Settings]:
    """The topology and the settings that a job of `ranks` would have on this machine."""
    peers = [PeerInfo.of_this_process("", LOOPBACK, 0)] * ranks
    if settings.shares_memory and too_limited_to_share(peers):
        settings = settings._replace(transport="tcp")
    name = "this machine"
    if settings.network == "libfabric" and not settings.shares_memory:
        name += f", by {network.describe(network.choose_nics(settings, LOOPBACK))}"
    return assumed_topology(peers, settings).replace(name=name), settings


def print_json(value: object) -> None:
    print(printable_json(msgspec.json.format(msgspec.json.encode(value)).decode()))


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
