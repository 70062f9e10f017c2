"""`plait bench`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from plait.bench import jobs, plot, report
from plait.bench.plan import make_plan
from plait.errors import UsageError
from plait.launch.environment import under_launcher


def bench(
    ops: Annotated[
        list[str] | None,
        typer.Argument(metavar="OP", help="Such as allgather, or all. The default is allreduce."),
    ] = None,
    ranks: Annotated[
        int,
        typer.Option(
            "--ranks", "-n", min=1, metavar="N", help="Local ranks, unless under a launcher."
        ),
    ] = 2,
    smallest: Annotated[
        str | None,
        typer.Option(
            "--minbytes", "-b", metavar="SIZE", help="The first size, such as 4K. The default is 8."
        ),
    ] = None,
    largest: Annotated[
        str | None,
        typer.Option("--maxbytes", "-e", metavar="SIZE", help="The last size. The default is 64M."),
    ] = None,
    factor: Annotated[
        int,
        typer.Option("--stepfactor", "-f", min=2, metavar="N", help="Multiply the size by this."),
    ] = 2,
    step: Annotated[
        str | None,
        typer.Option("--stepbytes", "-i", metavar="SIZE", help="Add this to the size instead."),
    ] = None,
    dtype: Annotated[
        str,
        typer.Option(
            "--datatype", "--dtype", "-d", metavar="TYPE", help="Such as int64 or bfloat16."
        ),
    ] = "float32",
    operator: Annotated[
        str, typer.Option("--op", metavar="NAME", help="The operator of reductions.")
    ] = "sum",
    iters: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Timed calls a size. By default, a time budget."),
    ] = None,
    algorithm: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Run this one: a name, or a schedule's file."),
    ] = None,
    against: Annotated[
        str, typer.Option(metavar="PEERS", help="Also time these, by turns: gloo,mpi.")
    ] = "",
    picture: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw the results in this file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Time collectives, checking every result."""
    plan = make_plan(ops or [], smallest, largest, factor, step, dtype, operator, iters, algorithm)
    peers = list(dict.fromkeys(filter(None, against.replace(" ", "").split(","))))
    if picture is not None:
        plot.check_target(picture)
    if not under_launcher():
        rows, is_writer = jobs.compare(plan, ranks, peers, _show_progress), True
    elif peers:
        raise UsageError("--against starts its own ranks, so it cannot run under a launcher")
    else:
        rows, is_writer = jobs.join(plan)
    if is_writer:
        print(report.as_json(rows) if as_json else report.as_table(rows, peers))
        if picture is not None:
            plot.draw(rows, picture)
    raise typer.Exit(int(any(row.wrong_anywhere for row in rows)))


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
