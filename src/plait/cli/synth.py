"""`plait synth`"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from plait.bench.plan import names_a_file, parse_bytes
from plait.cli.options import Json, Root, SameRoot, Target, print_json, print_lines
from plait.cost import units
from plait.errors import UsageError
from plait.formats import files, load_collective, load_topology, save_schedule, saving
from plait.formats.msccl.runtimes import RUNTIMES, can_load
from plait.schedule.collectives import collective_named
from plait.topology.printable import printable

if TYPE_CHECKING:
    from plait.synth import Result

_STATUSES = {"found": 0, "infeasible": 1, "out of time": 3}
_INTERRUPTED = 130
_QUIET_SECONDS = 10

Count = int | None


def synth(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="A collective, or a file that defines one.")
    ],
    topology: Annotated[str, typer.Option(metavar="NAME|FILE", help="Such as dgx1 or torus:4x4.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The schedule's file.")
    ] = None,
    chunks: Annotated[
        Count,
        typer.Option(
            metavar="C", help="Cut a rank's data into this many. With --pareto, the most."
        ),
    ] = None,
    steps: Annotated[
        Count, typer.Option(metavar="S", help="A chunk moves one hop in a step.")
    ] = None,
    rounds: Annotated[
        Count,
        typer.Option(
            metavar="R", help="Over all steps. In a round, a link carries its width in chunks."
        ),
    ] = None,
    frontier: Annotated[
        bool, typer.Option("--pareto", help="Find the best for each number of steps.")
    ] = False,
    root: Root = None,
    size: Annotated[
        str,
        typer.Option(
            "--bytes", metavar="SIZE", help="The size to be quick at, without --steps and --rounds."
        ),
    ] = "64M",
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For the search.")] = 60.0,
    to: Target = "plait",
    same_root: SameRoot = False,
    as_json: Json = False,
) -> None:
    """Find a schedule for a topology, and prove it.

    With --pareto, the last point goes to -o, and the others beside it with their counts in their
    names; -o may then be a folder. For XML, without --steps and --rounds, it takes the quickest
    schedule that is within the runtime's limits.

    The exit status is 1 if there is no schedule, and 3 if --time-limit came first. Verifying comes
    on top of that limit.
    """
    if frontier and (steps, rounds) != (None, None):
        raise UsageError("--pareto finds the steps and rounds, so it takes neither")
    saving.check_target(to)
    if output and not (frontier and output.is_dir()):
        files.check_target(output)
    collective, own_root = load_collective(op) if names_a_file(op) else (op, 0)
    place, nbytes = load_topology(topology), parse_bytes(size)
    if output:
        saving.check_call(to, collective_named(collective), place.size, same_root)
    from plait.synth import pareto, synthesize  # the solver is slow to import, and an extra

    with _progress() as progress:
        common: dict[str, Any] = {"time_limit": time_limit, "progress": progress}
        common["root"] = own_root if root is None else root
        if frontier:
            results = pareto(collective, place, most_chunks=chunks, **common)
        else:
            counts: dict[str, Any] = {"chunks": chunks, "steps": steps, "rounds": rounds}
            fits = None
            if output and to in RUNTIMES:
                fits = functools.partial(can_load, RUNTIMES[to], same_root=same_root)
            results = [synthesize(collective, place, nbytes=nbytes, fits=fits, **counts, **common)]

    paths = [_path(output, result, result is results[-1]) for result in results]
    for result, path in zip(results, paths, strict=True):
        if result.schedule and path:
            save_schedule(result.schedule, path, to=to, same_root=same_root)
    if as_json:
        values = list(map(_as_json, results, paths))
        print_json(values if frontier else values[0])
    else:
        print_lines(_lines(results, paths, nbytes))
    last = results[-1] if results else None
    if last and last.was_interrupted and not last.schedule:
        raise typer.Exit(_INTERRUPTED)
    raise typer.Exit(_STATUSES[last.status if last else "out of time"])


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A solver or the verifier may say nothing for long, so the clock is shown beside it."""
    console, began, latest = Console(stderr=True, soft_wrap=True), time.monotonic(), ""
    is_over = threading.Event()

    def show(doing: str) -> None:
        nonlocal latest
        latest, line = doing, Text(f"{time.monotonic() - began:3.0f} s: {printable(doing)}")
        if status:
            status.update(line)
        else:
            console.print(line)

    def tick() -> None:
        while not is_over.wait(1 if status else _QUIET_SECONDS):
            show(latest)

    with console.status("") if console.is_terminal else contextlib.nullcontext() as status:
        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield show
        finally:
            is_over.set()
            clock.join()


def _path(output: Path | None, result: "Result", is_last: bool) -> Path | None:
    if output is None or result.schedule is None:
        return None
    if output.is_dir():
        return output / f"{result.schedule.name}.json"
    counts = f"{result.chunks}_{result.steps}_{result.rounds}"
    return output if is_last else output.with_stem(f"{output.stem}_{counts}")


def _lines(results: list["Result"], paths: list[Path | None], nbytes: int) -> Iterator[str]:
    for result, path in zip(results, paths, strict=True):
        if result.schedule is None:
            yield f"{'interrupted' if result.was_interrupted else result.status}: {result.reason}"
            continue
        gap = f"{result.gap:.1%} over the bound" if result.gap > 0 else "at the bound"
        if not (result.bounds and result.bounds.rounds_per_chunk) and result.steps:
            gap = "which no link bounds"
        yield (
            f"found (C,S,R) = ({result.chunks},{result.steps},{result.rounds}): "
            f"{_rounds(result.rounds_per_chunk)}, {gap}{f'; wrote {path}' * bool(path)}"
        )
        if not result.schedule.proof.identical_bits:
            yield "its ranks may get different bits, so it runs only when it is named"
    if not results:
        yield "out of time: no schedule was complete"
    elif (bounds := results[0].bounds) and bounds.steps:
        yield f"bounds: {bounds.steps} steps, {_rounds(bounds.rounds_per_chunk)}"
        if bounds.rounds_cause:
            yield f"the bottleneck is {bounds.rounds_cause}"
        yield from _prices(results[0], nbytes)
    if results and results[0].was_interrupted and results[0].schedule:
        yield "interrupted: a longer search might have found better"
    elif len(results) > 1 and not results[0].is_optimal:
        yield "not everything was tried to the end, so there may be better points"


def _rounds(ratio: Fraction) -> str:
    number = str(ratio) if ratio.denominator < 1000 else f"{float(ratio):.4g}"
    return f"{number} round{'s' * (ratio != 1)} a chunk"


def _prices(result: "Result", nbytes: int) -> Iterator[str]:
    if result.seconds is None:
        return
    line = f"for {units.size(nbytes)} it takes {units.duration(result.seconds)}"
    if result.bound:
        line += f", and no schedule can beat {units.duration(result.bound.seconds)}"
    yield line
    if rival := result.built_in:
        price = f"{rival.name}, takes {units.duration(rival.seconds)}"
        verdict = ": it is as good, and needs no file" * result.built_in_is_as_good
        yield f"the best built-in, {price}{verdict}"


def _as_json(result: "Result", path: Path | None) -> dict[str, object]:
    value: dict[str, object] = {"status": result.status, "interrupted": result.was_interrupted}
    if bounds := result.bounds:
        value |= {
            "least_steps": bounds.steps,
            "least_rounds_per_chunk": str(bounds.rounds_per_chunk),
            "steps_cause": bounds.steps_cause,
            "rounds_cause": bounds.rounds_cause,
        }
    if result.schedule is None:
        return value | {"reason": result.reason}
    if result.seconds is not None:
        value["predicted_us"] = result.seconds * 1e6
    if result.bound:
        value |= {"bound_us": result.bound.seconds * 1e6, "bound_cause": result.bound.cause}
    if rival := result.built_in:
        value["built_in"] = {
            "name": rival.name,
            "predicted_us": rival.seconds * 1e6,
            "as_good": result.built_in_is_as_good,
        }
    return value | {
        "chunks": result.chunks,
        "steps": result.steps,
        "rounds": result.rounds,
        "rounds_per_chunk": str(result.rounds_per_chunk),
        "gap": result.gap,
        "optimal": result.is_optimal,
        "file": path and str(path),
    }
