"""Run a plan: in the launcher's job, or in local jobs, with the libraries taking turns."""

from __future__ import annotations

import contextlib
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from plait.bench.libraries import LIBRARIES, supports
from plait.bench.peers import Launch
from plait.bench.plan import PeerRow, Plan, Row
from plait.bench.timing import measure
from plait.errors import Error, UsageError
from plait.launch.running import run_ranks

_ROUNDS = 3  # a machine's speed drifts, so a comparison takes the median of several turns


def join(plan: Plan) -> tuple[list[Row], bool]:
    """Be one rank of the launcher's job. Return the rows, and whether this rank reports them."""
    with contextlib.closing(LIBRARIES["plait"](plan)) as library:
        return measure(library, plan), library.rank == 0


def compare(
    plan: Plan,
    ranks: int,
    peers: dict[str, Launch],
    rounds: int | None,
    progress: Callable[[str], None],
) -> list[Row]:
    launches = {"plait": Launch("plait", [], {})} | peers
    rounds = rounds or (_ROUNDS if peers else 1)
    turns: dict[tuple[str, int], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    try:
        for number in range(1, rounds + 1):
            for name, launch in launches.items():
                progress(f"round {number} of {rounds}: {name}")
                if ops := [op for op in plan.ops if supports(launch.library, plan, op)]:
                    for row in _run(name, launch, msgspec.structs.replace(plan, ops=ops), ranks):
                        turns[row.op, row.bytes][name].append(row)
    finally:
        progress("")
    return [combine(by_library) for by_library in turns.values()]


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
        return msgspec.structs.replace(wrong[0], wrong=sum(row.wrong for row in wrong))
    median = msgspec.structs.replace(rows[0])
    median.set_times(
        statistics.median(row.time_us or 0 for row in rows),
        statistics.median(row.p99_us or 0 for row in rows),
    )
    return median


def _run(name: str, launch: Launch, plan: Plan, ranks: int) -> list[Row]:
    said: list[str] = []
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder:
        Path(folder, "plan.json").write_bytes(msgspec.json.encode(plan))
        status = run_ranks(
            [*launch.prefix, sys.executable, "-m", "plait.bench.worker", launch.library, folder],
            1 if launch.prefix else ranks,
            output=lambda rank, _, line: said.append(line.decode(errors="replace").rstrip()),
            notice=said.append,
            bind=not launch.prefix,
            variables={"OMP_NUM_THREADS": "1", **launch.variables},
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
