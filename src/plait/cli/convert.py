"""`plait convert`"""

from pathlib import Path
from typing import Annotated

import typer

from plait import formats
from plait.cli.options import Json, SameRoot, Target, print_json, print_lines


def convert(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A schedule in any format.")],
    to: Target,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new file.")],
    instances: Annotated[
        int, typer.Option(metavar="N", help="XML: copies that run side by side.")
    ] = 1,
    in_place: Annotated[
        bool | None,
        typer.Option("--in-place/--out-of-place", help="XML: the calls that it serves."),
    ] = None,
    same_root: SameRoot = False,
    as_json: Json = False,
) -> None:
    """Verify a schedule, and write it in another format."""
    schedule = formats.convert(
        file, output, to=to, instances=instances, in_place=in_place, same_root=same_root
    )
    if as_json:
        print_json({"file": str(output), "collective": schedule.collective, "ranks": schedule.size})
    else:
        print_lines([f"wrote {output}: {schedule.collective} on {schedule.size} ranks, as {to}"])
