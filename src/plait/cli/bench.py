"""`plait bench`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from plait.bench import jobs, markdown, plot, report
from plait.bench.peers import launches_of
from plait.bench.plan import make_plan, parse_arrays, parse_sizes
from plait.errors import UsageError
from plait.launch.environment import under_launcher
from plait.topology.printable import printable, printable_json
from plait.utils.extras import require_extra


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
    listed: Annotated[
        str | None,
        typer.Option("--sizes", metavar="SIZES", help="Just these sizes, such as 8,1K,16M."),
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
    kinds: Annotated[
        str,
        typer.Option(
            "--arrays", metavar="KINDS", help="plait's arrays: ordinary, shared, or both by turns."
        ),
    ] = "ordinary",
    with_limit: Annotated[
        bool, typer.Option("--limit", help="Also time a plain copy of what must be moved.")
    ] = False,
    against: Annotated[
        str,
        typer.Option(
            metavar="PEERS", help="Also time these, by turns: gloo, mpi, or folders of MPIs."
        ),
    ] = "",
    rounds: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Turns of each library. 3 in a comparison, or 1."),
    ] = None,
    through_torch: Annotated[
        bool, typer.Option("--torch", help="Call plait through torch.distributed.")
    ] = False,
    picture: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw the results in this file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown tables, a column a size.")
    ] = False,
) -> None:
    """Time collectives, checking every result.

    K, M and G are powers of 1,024. busbw is algbw times 2(P-1)/P for allreduce, times (P-1)/P for
    allgather, reduce_scatter, alltoall, gather and scatter, and otherwise algbw. Large sizes get
    few calls, so raise --iters for their p99.

    Peers always get ordinary arrays, and their results are checked too. A peer's cell is "-" where
    it lacks the collective, type or operator. For folders of MPIs, mpi4py must be the wheel from
    PyPI, which can load any of them. A cell of --markdown has the fastest peer's time over plait's,
    then plait's time and the limit.

    --json prints a list of rows with op, bytes, count, dtype, operator, ranks, arrays, network,
    algorithm, wrong, time_us, p99_us, algbw, busbw, bound_us, bound_share, limit_us and against.
    That has library, wrong, time_us, p99_us, busbw and ratio for each peer.

    The exit status is 1 if a result is wrong or a rank fails, and 2 for bad usage.
    """
    sizes = parse_sizes(listed, smallest, largest, factor, step)
    plan = make_plan(
        ops or [],
        sizes,
        dtype,
        operator,
        iters,
        algorithm,
        through_torch=through_torch,
        with_limit=with_limit,
    )
    arrays = parse_arrays(kinds)
    if as_json and as_markdown:
        raise UsageError("choose one of --json and --markdown")
    peers = list(dict.fromkeys(filter(None, map(str.strip, against.split(",")))))
    if through_torch:
        require_extra("--torch", "torch", "torch")
    if picture is not None:
        plot.check_target(picture)
    if not under_launcher():
        launches = launches_of(peers, ranks)
        rows, is_writer = jobs.compare(plan, arrays, ranks, launches, rounds, _show_progress), True
        peers = list(launches)
    elif peers or rounds:
        option = "--against" if peers else "--rounds"
        raise UsageError(f"{option} starts its own ranks, so it cannot run under a launcher")
    else:
        rows, is_writer = jobs.join(plan, arrays)
    if is_writer:
        if as_json:
            print(printable_json(report.as_json(rows)))
        else:
            print(markdown.as_markdown(rows, plan) if as_markdown else report.as_table(rows, peers))
        if picture is not None:
            plot.draw(rows, picture)
    raise typer.Exit(int(any(row.wrong_anywhere for row in rows)))


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{printable(text)}", end="", file=sys.stderr, flush=True)
