"""`plait status`"""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from plait.cli.options import Json, print_json, print_lines
from plait.launch.roster import name_ranks
from plait.runtime.settings import resolve

if TYPE_CHECKING:
    from plait.runtime.status import Rank, Status

_FINDINGS = {
    "running": "is in no call",
    "unresponsive": "does not answer: it is stopped, or cut off from the network",
    "dead": "has exited or was killed",
    "finished": "has finished",
}


def status(
    address: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS", help="Any rank's g.address, as a long wait's warning has."
        ),
    ],
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="How long a rank has to answer.")
    ] = 2.0,
    as_json: Json = False,
) -> None:
    """Show what each rank of a running job waits for, and name the straggler.

    A rank is waiting if a thread blocks in a call, and running if none does. It is unresponsive if
    it does not answer in time, finished if it said goodbye to a rank that still runs, and dead if
    it ended otherwise.

    A collective waits for the ranks that have not begun it, or else for its next partners. A
    straggler is waited for and waits for nobody, and ranks that wait in a circle are a deadlock.
    Ranks have their numbers of init, or of the last grow.

    --json gives size, stragglers, deadlock and ranks. Each rank has rank, host, pid, address,
    state, call, waits_for, waiting_seconds, waiting_since in Unix time, the calls in_flight, and
    the errors that have broken its groups.

    It needs the job's PLAIT_SECRET. If the job was given none, run it as the job's user on that
    rank's host, or with the same key file.
    """
    from plait.runtime.status import ask

    found = ask(address, resolve({}).secret, timeout)
    if as_json:
        print_json(found)
    else:
        print_lines([*_table(found), "", *_verdict(found)])


def _table(found: "Status") -> Iterator[str]:
    rows = [("Rank", "Host", "Pid", "State", "Waits for", "Since", "Current or last call")]
    rows += map(_row, found.ranks)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _row(rank: "Rank") -> tuple[str, str, str, str, str, str, str]:
    since = ""
    if rank.waiting_since is not None:
        clock = time.strftime("%H:%M:%S", time.localtime(rank.waiting_since))
        since = f"{clock} ({rank.waiting_seconds:.1f} s)"
    awaited = name_ranks(rank.waits_for) if rank.waits_for else ""
    return str(rank.rank), rank.host, str(rank.pid), rank.state, awaited, since, rank.call or ""


def _verdict(found: "Status") -> Iterator[str]:
    for error in dict.fromkeys(error for rank in found.ranks for error in rank.errors):
        yield from f"A group is broken: {error}".split("\n")
    for rank in (found.ranks[each] for each in found.stragglers):
        who = f"rank {rank.rank} (host {rank.host}, pid {rank.pid})"
        yield f"Straggler: {who} {_FINDINGS[rank.state]}."
    if found.deadlock:
        circle = ", which waits for ".join(f"rank {each}" for each in found.deadlock[1:])
        first = found.deadlock[0]
        yield f"Deadlock: rank {first} waits for {circle}, which waits for rank {first}."
    elif not found.stragglers:
        yield "No rank holds up another."
