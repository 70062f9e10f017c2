"""`plait verify`"""

from collections.abc import Iterator
from typing import Annotated

import typer

from plait.cli.options import Json, TopologyName, print_json, print_lines
from plait.cost.fit import Fit, check_fit
from plait.errors import ScheduleError
from plait.formats import files, load_schedule, load_topology
from plait.schedule import Schedule


def verify(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A schedule in any format.")],
    topology: TopologyName = None,
    as_json: Json = False,
) -> None:
    """Prove a schedule right, and that it fits a topology's links.

    The exit status is 1 if it is wrong or does not fit, and 2 if it cannot be read.
    """
    place = load_topology(topology) if topology else None
    try:
        schedule = load_schedule(file)
        with files.blaming(file):
            fit = check_fit(schedule, place) if place else Fit(None)
    except ScheduleError as error:
        if as_json:
            print_json({"valid": False, "error": str(error)})
        raise
    if as_json:
        print_json(_as_json(schedule, fit))
    else:
        print_lines(_lines(file, schedule, fit, place.name if place else ""))


def _as_json(schedule: Schedule, fit: Fit) -> dict[str, object]:
    value = {
        "valid": True,
        "collective": schedule.collective,
        "ranks": schedule.size,
        "root": schedule.root,
        "chunks_per_block": schedule.programs[0].chunks,
        "identical_bits": schedule.proof.identical_bits,
        "in_place": schedule.proof.in_place,
        "zero_copy": schedule.proof.zero_copy,
        "zero_copy_in_place": schedule.proof.zero_copy_in_place,
    }
    if whole := schedule.timetable:
        value |= {"steps": len(whole.steps), "rounds": whole.rounds, "sends": whole.sends}
        value |= {"useless_sends": whole.sends - whole.pruned().sends}
    return value | fit._asdict()


def _lines(file: str, schedule: Schedule, fit: Fit, topology: str) -> Iterator[str]:
    root = f" with root {schedule.root}" * schedule.definition.rooted
    yield f"{file} is a correct {schedule.collective} on {schedule.size} ranks{root}."
    if whole := schedule.timetable:
        useless = whole.sends - whole.pruned().sends
        yield (
            f"It takes {len(whole.steps)} steps and {whole.rounds} rounds on {whole.widths.name}. "
            f"Of its {whole.sends} sends, {useless or 'none'} are useless."
        )
    if not schedule.proof.identical_bits:
        yield "Its ranks may get different bits, so it runs only when it is named."
    if fit.places:
        yield f"It fits {topology} once its ranks are mapped to {list(fit.places)}, as plait does."
    elif topology:
        yield f"It fits {topology}."
    if fit.rounds_as_numbered:
        yield f"As they are numbered, it would take {fit.rounds_as_numbered} rounds."
