"""`plait explain`"""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from plait import cost
from plait.bench import plot, trials
from plait.bench.plan import parse_bytes
from plait.cli.options import (
    Bytes,
    Json,
    Picture,
    Ranks,
    Root,
    TopologyName,
    local_job,
    print_json,
)
from plait.cost.candidates import laid
from plait.cost.explanation import explain_on
from plait.cost.model import PARTS
from plait.cost.tuning import Platform
from plait.errors import UsageError
from plait.formats import load_schedules, load_topology
from plait.launch import init, spawn
from plait.launch.environment import has_fellows, under_launcher
from plait.runtime import settings
from plait.runtime.group import Group
from plait.runtime.tuning_inputs import platform_of
from plait.schedule import Schedule
from plait.schedule.collectives import collective_named
from plait.topology import Topology
from plait.views import pictures, text

Times = dict[int, dict[str, float]]


class _Question(NamedTuple):
    op: str
    nbytes: int
    root: int
    files: list[str]
    sizes: list[int]
    unmapped: bool
    shared: bool

    def answer(
        self, topology: Topology, schedules: tuple[Schedule, ...], platform: Platform
    ) -> cost.Explanation:
        call = self.op, topology.size, self.root
        stems = {Path(file).stem for file in self.files}
        # Those of PLAIT_SCHEDULES may be for other calls, but one named here must fit.
        fitting = [
            s for s in schedules if s.name in stems or (s.collective, s.size, s.root) == call
        ]
        if self.unmapped:
            fitting += [
                s.unmapped(f"{s.name}_unmapped") for s in fitting if laid(s, topology).places
            ]
        return explain_on(
            platform, self.op, self.nbytes, topology, fitting, self.root, shared=self.shared
        )

    def answer_for(self, group: Group) -> cost.Explanation:
        return self.answer(group.topology, group._calls.schedules, group._calls.platform)

    def measure(self, group: Group) -> tuple[cost.Explanation, Times]:
        explanation = self.answer_for(group)
        names = [entry.name for entry in explanation.candidates]
        # A name takes the engine's fast path, but the group does not know an unmapped schedule's.
        known = {schedule.name for schedule in group._calls.schedules}
        ways = [
            e.candidate if isinstance(e.candidate, Schedule) and e.name not in known else e.name
            for e in explanation.candidates
        ]
        times = {
            n: trials.measure(group, self.op, n, ways, root=self.root, shared=self.shared)
            for n in self.sizes
        }
        return explanation, {n: dict(zip(names, each, strict=True)) for n, each in times.items()}


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="A collective, such as allreduce.")],
    size: Bytes = "1M",
    topology: TopologyName = None,
    files: Annotated[
        list[str] | None, typer.Option("--schedule", metavar="FILE", help="A further candidate.")
    ] = None,
    more_files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="More files for --schedule.")
    ] = None,
    ranks: Ranks = None,
    root: Root = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run each candidate.")] = False,
    unmapped: Annotated[
        bool,
        typer.Option("--unmapped", help="Also each mapped schedule with its ranks as numbered."),
    ] = False,
    shared: Annotated[bool, typer.Option("--shared", help="On shared arrays.")] = False,
    picture: Picture = None,
    as_json: Json = False,
) -> None:
    """Price the algorithms for a call, and say which wins and why.

    The topology is by default PLAIT_TOPOLOGY, or else the launcher's job, or else this machine.
    --measure runs on float32, and --plot draws the prices over sizes.

    --json prints chosen, bound_us, bound_cause, and candidates with name, predicted_us,
    measured_us, latency_us, wire_us, copy_us, reduce_us, bottleneck, why and notes.
    """
    if more_files and not files:
        raise UsageError(f"unexpected argument {more_files[0]!r}; a file follows --schedule")
    if picture is not None:
        plot.check_target(picture)
    nbytes, root = parse_bytes(size), (root or 0) * collective_named(op).rooted
    sweep = [8 << shift for shift in range(0, max(nbytes >> 3, 1).bit_length(), 2)]
    sizes = sorted({nbytes, *sweep * bool(picture)})
    named = [*(files or ()), *(more_files or ())]
    question = _Question(op, nbytes, root, named, sizes, unmapped, shared)
    given = settings.resolve({"topology": topology})
    paths = [*question.files, *given.schedules]
    known = load_topology(given.topology) if given.topology else None
    if known and ranks not in (None, known.size):
        raise UsageError(f"{known.name} has {known.size} ranks, not {ranks}")
    # Only the job itself knows its hosts and their cards.
    asks_the_job = under_launcher() if measure else not known and not ranks and has_fellows()
    ranks = known.size if known else ranks or 2

    times: Times = {}
    if asks_the_job:
        with init(topology=given.topology, schedules=paths) as group:
            explanation, times = (
                question.measure(group) if measure else (question.answer_for(group), {})
            )
            if group.rank:
                return
    elif not measure:
        priced, given = (known, given) if known else local_job(ranks, given)
        explanation = question.answer(priced, load_schedules(paths), platform_of(given, priced))
    elif ranks > 64:
        raise UsageError(f"--measure would start {ranks} ranks here; run it under a launcher")
    else:
        explanation, times = spawn(
            question.measure, ranks, topology=given.topology, schedules=paths
        )[0]

    measured = times.get(nbytes, {})
    if as_json:
        print_json(_as_json(explanation, measured))
    else:
        print(text.of_explanation(explanation, measured, shared=shared))
    if picture is not None:
        drawn = [
            1 << shift for shift in range(3, max(nbytes.bit_length(), 24 if times else 30) + 1)
        ]
        pictures.of_prices(explanation, drawn, times, picture, shared=shared)


def _as_json(explanation: cost.Explanation, measured: dict[str, float]) -> dict[str, Any]:
    candidates = [
        {"name": name, "predicted_us": price.seconds * 1e6}
        | ({"measured_us": measured[name] * 1e6} if measured else {})
        | {f"{part}_us": getattr(price, part) * 1e6 for part in PARTS}
        | {"bottleneck": price.bottleneck, "why": why, "notes": notes}
        for name, price, why, _, notes in explanation.candidates
    ]
    seconds, cause = explanation.bound
    bound = {"bound_us": seconds * 1e6, "bound_cause": cause}
    return {"chosen": explanation.chosen, "candidates": candidates} | bound
