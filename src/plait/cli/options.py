"""Options that several commands have."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from plait.formats.saving import TARGETS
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
    typer.Option("--topology", metavar="NAME|FILE", help="Such as dgx1, ring:8 or cluster:16x8."),
]


def this_machine(ranks: int) -> Topology:
    """What a command prices for when it is given no topology."""
    return Topology([0] * ranks, name="this machine", cores=len(os.sched_getaffinity(0)))


def print_json(value: object) -> None:
    print(printable_json(msgspec.json.format(msgspec.json.encode(value)).decode()))


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
