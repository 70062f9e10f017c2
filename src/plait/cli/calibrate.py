"""`plait calibrate`"""

from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from plait import calibration
from plait.cli.options import Json, Ranks
from plait.formats import files, save_topology, topology_file
from plait.launch import init, spawn
from plait.launch.environment import under_launcher
from plait.runtime.group import Group
from plait.views import text


def calibrate(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The topology's file.")
    ],
    ranks: Ranks = None,
    as_json: Json = False,
) -> None:
    """Measure the cores and links of this machine, or of a job."""
    # An earlier calibration must not stand in the way, though it be missing or of another size.
    if under_launcher():
        with init(topology="") as group:
            if group.rank == 0:
                files.check_target(output)
            is_writer, content = group.rank == 0, _measure(group)
    else:
        files.check_target(output)
        is_writer, content = True, spawn(_measure, ranks or 2, topology="")[0]
    if is_writer:
        topology = topology_file.decode(content.decode())
        save_topology(topology, output)
        print(content.decode().rstrip() if as_json else "\n".join(text.of_topology(topology)))


def _measure(group: Group) -> bytes:
    # It is drawn only between measurements, which a thread of its own would disturb.
    bar = progress.Progress(
        console=Console(stderr=True), auto_refresh=False, disable=group.rank > 0
    )
    with bar:
        task = bar.add_task("calibrating")

        def advance(what: str, done: int, total: int) -> None:
            bar.update(task, description=f"{what:28}", completed=done, total=total, refresh=True)

        return topology_file.encode(calibration.calibrate(group, advance))
