"""`plait reshard`"""

from typing import Annotated

import typer

from plait.cli.options import Json, TopologyName, local_job, print_json
from plait.errors import UsageError
from plait.formats import load_topology
from plait.runtime import settings
from plait.sharding import Layout, plan
from plait.sharding.report import report_on
from plait.views import resharding

_MAX_IDLE_RANKS = 256  # they only signal, but each takes time to price


def reshard(
    shape: Annotated[
        str, typer.Option(metavar="SIZES", help="Of the whole array, such as 4096,4096.")
    ],
    mesh: Annotated[
        str,
        typer.Option(metavar="SIZES", help="How many ranks lie along each dimension, such as 2,2."),
    ],
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="PLACEMENTS",
            help="A placement for each dimension of the mesh, such as S0,R.",
        ),
    ],
    target: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="PLACEMENTS",
            help="Likewise. R is a copy, S0 a shard of axis 0, and P a term of a sum.",
        ),
    ],
    dtype: Annotated[
        str, typer.Option("--dtype", "-d", metavar="TYPE", help="Of an element.")
    ] = "float32",
    topology: TopologyName = None,
    as_json: Json = False,
) -> None:
    """Plan a resharding, and price it."""
    sides = (Layout(_numbers(mesh, "--mesh"), placements) for placements in (source, target))
    whole = plan(_numbers(shape, "--shape"), dtype, *sides)
    if named := settings.resolve({"topology": topology}).topology:
        place = load_topology(named)
        if place.size - whole.size > _MAX_IDLE_RANKS:
            place = place.restricted(range(whole.size))
    else:
        place = local_job(whole.size, settings.resolve({}))[0]
    report = report_on(whole, place)
    print_json(resharding.as_json(report)) if as_json else print(
        "\n".join(resharding.lines(report))
    )


def _numbers(text: str, option: str) -> list[int]:
    words = text.lower().strip("()[] ").replace("x", ",").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise UsageError(f"{option} takes whole numbers, as in 2,2, and not {text!r}")
    return list(map(int, words))
