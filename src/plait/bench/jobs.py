"""Run a plan: in the launcher's job, or in local jobs, with the libraries taking turns."""

from __future__ import annotations

import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from plait.bench.libraries import LIBRARIES, supports
from plait.bench.peers import PLAIT, Launch, common_variables
from plait.bench.plan import PeerRow, Plan, Row
from plait.bench.timing import measure
from plait.errors import Error, UsageError
from plait.launch.running import run_ranks

_ROUNDS = 3  # a machine's speed drifts, so a comparison takes the median of several turns
_ROWS_A_TURN = 8  # for the same reason turns are short, though each has whole collectives

Turns = dict[str, list[Row]]  # the rows of all turns, by who took them


def join(plan: Plan, arrays: list[str]) -> tuple[list[Row], bool]:
    """Be one rank of the launcher's job. Return the rows, and whether this rank reports them."""
    with contextlib.closing(LIBRARIES["plait"](plan)) as library:
        rows = [row for kind in arrays for row in measure(library, replace(plan, arrays=kind))]
        return rows, library.rank == 0


def compare(
    plan: Plan,
    arrays: list[str],
    ranks: int,
    peers: dict[str, Launch],
    rounds: int | None,
    progress: Callable[[str], None],
) -> list[Row]:
    """Return plait's rows for each kind of array, all set against the same turns of the peers."""
    rounds = rounds or (_ROUNDS if peers or len(arrays) > 1 else 1)
    step = max(1, _ROWS_A_TURN // len(plan.sizes)) if rounds > 1 else len(plan.ops)
    own: Turns = defaultdict(list)
    others: Turns = defaultdict(list)
    try:
        for number, first in itertools.product(range(rounds), range(0, len(plan.ops), step)):
            part = replace(plan, ops=plan.ops[first : first + step])
            stage = f"round {number + 1} of {rounds}, {part.ops[0]}"
            for kind in arrays:
                progress(f"{stage}: plait on {kind} arrays")
                own[kind] += take_turn("plait", PLAIT, replace(part, arrays=kind), ranks)
            for name, launch in peers.items():
                progress(f"{stage}: {name}")
                others[name] += take_turn(name, launch, part, ranks)
    finally:
        progress("")
    return [row for rows in own.values() for row in set_against(rows, others)]


def set_against(own: list[Row], peers: Turns) -> list[Row]:
    """Return one row for each collective and size, from the rows of all turns."""
    cells: dict[tuple[str, int], Turns] = defaultdict(lambda: defaultdict(list))
    for name, rows in ({"plait": own} | peers).items():
        for row in rows:
            cells[row.op, row.bytes][name].append(row)
    return [combine(by_library) for by_library in cells.values()]


def combine(by_library: dict[str, list[Row]]) -> Row:
    """Return plait's row, with its peers' beside it."""
    row = _median(by_library["plait"])
    others = {name: _median(rows) for name, rows in by_library.items() if name != "plait"}
    row.against = {}
    for name, peer in others.items():
        ratio = peer.time_us / row.time_us if peer.time_us and row.time_us else None
        speeds = peer.time_us, peer.p99_us, peer.busbw
        row.against[name] = PeerRow(peer.algorithm, peer.wrong, *speeds, ratio)
    return row


def _median(rows: list[Row]) -> Row:
    if wrong := [row for row in rows if row.wrong]:
        return replace(wrong[0], wrong=sum(row.wrong for row in wrong))
    median = replace(rows[0])
    if median.limit_us is not None:
        median.limit_us = statistics.median(row.limit_us or 0 for row in rows)
    median.set_times(
        statistics.median(row.time_us or 0 for row in rows),
        statistics.median(row.p99_us or 0 for row in rows),
    )
    return median


def take_turn(name: str, launch: Launch, plan: Plan, ranks: int) -> list[Row]:
    """Time, in a job of its own, as much of the plan as the library offers."""
    if not (ops := [op for op in plan.ops if supports(launch.library, plan, op)]):
        return []
    plan = replace(plan, ops=ops, with_limit=plan.with_limit and launch == PLAIT)
    said: list[str] = []
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder:
        Path(folder, "plan.json").write_bytes(msgspec.json.encode(plan))
        status = run_ranks(
            [*launch.prefix, sys.executable, "-m", "plait.bench.worker", launch.library, folder],
            1 if launch.prefix else ranks,
            output=lambda rank, _, line: said.append(line.decode(errors="replace").rstrip()),
            notice=said.append,
            bind=not launch.prefix,
            variables=common_variables() | launch.variables,
        )
        if status == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if (mistake := Path(folder, "mistake.txt")).exists():
            raise UsageError(mistake.read_text())
        if status:
            raise Error("\n".join([f"the {name} job failed with status {status}:", *said[-40:]]))
        rows = msgspec.json.decode(Path(folder, "rows.json").read_bytes(), type=list[Row])
    if rows[0].ranks != ranks:
        raise UsageError(f"{launch.prefix[0]} does not belong to the MPI that mpi4py loads")
    return rows
