"""`plait show`"""

from pathlib import Path
from typing import Annotated

import typer

from plait.bench import plot
from plait.bench.plan import names_a_file, parse_bytes
from plait.cli.options import Bytes, Json, Picture, Ranks, Root, TopologyName, print_json
from plait.cost.bounds import bottleneck
from plait.cost.candidate import BuiltIn
from plait.cost.candidates import named
from plait.cost.mapping import mapped
from plait.cost.model import Profile
from plait.errors import UsageError
from plait.formats import load_schedule, load_topology, topology_file
from plait.formats.loading import holds_schedule
from plait.schedule import Schedule
from plait.schedule.collectives import collective_named
from plait.topology import Topology
from plait.topology.named import is_name
from plait.views import pictures, text
from plait.views.journey import origin_of

_MAX_RANKS = 256


def show(
    what: Annotated[
        str,
        typer.Argument(
            metavar="FILE|NAME", help="A schedule or a topology: ring, dgx1, or a file."
        ),
    ],
    op: Annotated[
        str | None,
        typer.Option(
            metavar="OP",
            help="The collective of a built-in algorithm (allreduce), or of a topology's "
            "bottleneck (allgather).",
        ),
    ] = None,
    root: Root = None,
    ranks: Ranks = None,
    topology: TopologyName = None,
    size: Bytes = "1M",
    picture: Picture = None,
    chunk: Annotated[
        str | None,
        typer.Option(metavar="RANK[:N]", help="The chunk of an input that the picture follows."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a schedule step by step, or a topology.

    In a topology's picture, the links of the bottleneck have a pink outline, and its smaller side
    is shaded. Each half of a cable shows the direction that leaves its end.

    In a schedule's, colours are the time that each link is busy in a call of --bytes. Below stand
    one chunk's way through the first slice, that slice's rounds, and the busiest links.
    """
    if picture is not None:
        plot.check_target(picture)
    is_file = (names_a_file(what) and not is_name(what)) or Path(what).is_file()
    if not holds_schedule(what) if is_file else what != "ring" and is_name(what):
        _show_topology(load_topology(what), op or "allgather", root or 0, picture, as_json)
        return
    schedule = load_schedule(what) if is_file else None
    ranks = schedule.size if schedule else ranks
    if schedule and schedule.timetable and not topology:
        place = schedule.timetable.widths.topology()
    else:
        place = load_topology(topology or f"full:{ranks or 4}")
    if ranks not in (None, place.size):
        raise UsageError(f"{place.name} has {place.size} ranks, not {ranks}")
    schedule = (
        mapped(schedule, place)
        if schedule
        else _built_in(what, op or "allreduce", root or 0, place)
    )
    profile, origin = Profile(schedule, place), origin_of(schedule, chunk)
    if as_json:
        print_json(_as_json(profile, schedule))
    else:
        print("\n".join(text.of_schedule(schedule)))
    if picture is not None:
        pictures.of_schedule(profile, parse_bytes(size), origin, picture)


def _show_topology(
    topology: Topology, op: str, root: int, picture: Path | None, as_json: bool
) -> None:
    collective_named(op).check_group(topology.size, root)
    if as_json:
        print(topology_file.encode(topology).decode(), end="")
    else:
        print("\n".join(text.of_topology(topology)))
    if picture is not None:
        pictures.of_topology(topology, op, bottleneck(op, topology, root), picture)


def _built_in(name: str, op: str, root: int, topology: Topology) -> Schedule:
    if topology.size > _MAX_RANKS:
        raise UsageError(f"a built-in is shown for at most {_MAX_RANKS} ranks")
    collective_named(op).check_group(topology.size, root)
    found = named(name, op, topology, root)
    assert isinstance(found, BuiltIn)
    return found.schedule()


def _as_json(profile: Profile, schedule: Schedule) -> dict[str, object]:
    steps = [
        [[[text.of_step(s) for s in each.unroll(lane)] for lane in phase] for phase in each.phases]
        for each in schedule.programs
    ]
    return {
        "name": schedule.name,
        "collective": schedule.collective,
        "ranks": schedule.size,
        "rounds": profile.rounds,
        "chunks_by_link": {wire.name: load.chunks for wire, load in profile.wires().items()},
        "steps": steps,
    }
