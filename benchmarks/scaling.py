"""Time 2 to 16 ranks and PLAIT_THREADS, on ordinary and shared arrays, beside the installed peers.

    python benchmarks/scaling.py

It needs no network, and ends within --seconds: a job that is still running then is killed. The
results are written anew after every job, as Markdown and, beside that, as JSON.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import re
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

import plait
from plait.bench import jobs, markdown, report
from plait.bench.limit import SMALLEST_BYTES
from plait.bench.peers import PLAIT, launches_of
from plait.bench.plan import ARRAYS, Plan, Row
from plait.runtime.hosts import usable_cores

OPS = ["allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall"]
RANKS, THREADS = (2, 4, 8, 16), (2, 4, 8)
SIZES, LARGEST = [8, 32 << 10, 1 << 20, 16 << 20], 64 << 20
VECTORS_A_RANK = 8  # input, output, an MPI's scratch, and what the allocator keeps
JOB_SECONDS = 60  # so that a peer that hangs leaves time for the others
STOP_SECONDS = 6  # a job gets 3 s to stop before it is killed, and Python must start and end
CORES = usable_cores()


class Job(NamedTuple):
    ranks: int
    peer: str = ""  # none for plait
    arrays: str = "ordinary"
    threads: int = 1

    def __str__(self) -> str:
        own = f"plait on {self.arrays} arrays, PLAIT_THREADS={self.threads}"
        return f"{self.ranks} ranks, {Path(self.peer).name or own}"


class OutOfTime(BaseException):
    """Not an Exception, which code on the way out might catch."""


@contextlib.contextmanager
def at_most(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))  # 0 would mean never
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def field(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else ""


def installed_peers(folder: Path) -> list[str]:
    peers = []
    if importlib.util.find_spec("mpi4py"):
        homes = sorted(path.parents[1].resolve() for path in folder.glob("*/bin/mpiexec"))
        peers = [str(home) for home in homes if home != Path(sys.prefix).resolve()] or ["mpi"]
    return peers + (["gloo"] if importlib.util.find_spec("torch") else [])


def schedule(all_ranks: list[int], peers: list[str], rounds: int) -> list[Job]:
    """The jobs, those that matter most first, since the deadline may cut the list anywhere."""
    # Gloo is slow to start and far behind the MPIs, so beside them it gets one late turn.
    late = [peer for peer in peers if peer == "gloo" and len(peers) > 1]
    one_round = []
    for ranks in all_ranks:
        # Threads need cores of their own, but the least case shows what happens without them.
        counts = [n for n in THREADS if ranks * n <= max(CORES, 4)]
        one_round += [Job(ranks, "", arrays, n) for n in (1, *counts) for arrays in ARRAYS]
        one_round += [Job(ranks, peer) for peer in peers if peer not in late]
    once = [Job(ranks, peer) for ranks in all_ranks for peer in late]
    return one_round * min(rounds, 2) + once + one_round * (rounds - 2)


def plan_for(ranks: int) -> Plan:
    available = int(field("meminfo", "MemAvailable").split()[0]) << 10
    sizes = [*SIZES, LARGEST] if ranks <= CORES else SIZES
    fitting = [size for size in sizes if size * ranks * VECTORS_A_RANK <= available]
    return Plan(OPS, fitting, with_limit=True)


class Survey:
    def __init__(self, all_ranks: list[int], seconds: float) -> None:
        self.deadline = time.monotonic() + seconds - STOP_SECONDS
        self.plans = {ranks: plan_for(ranks) for ranks in all_ranks}
        self.turns: dict[Job, list[list[Row]]] = defaultdict(list)
        self.durations: dict[Job, float] = {}
        self.failures: dict[Job, str] = {}

    def has_room_for(self, job: Job) -> bool:
        left = self.deadline - time.monotonic()
        return job not in self.failures and left > self.durations.get(job, 1)

    def run(self, job: Job) -> None:
        started = time.monotonic()
        left = self.deadline - started
        print(f"{left:4.0f} s left: {job}", file=sys.stderr)
        os.environ["PLAIT_THREADS"] = str(job.threads)  # the launcher binds ranks by it too
        plan = msgspec.structs.replace(self.plans[job.ranks], arrays=job.arrays)
        try:
            with at_most(min(left, JOB_SECONDS)):
                launches = launches_of([job.peer], job.ranks) if job.peer else {"plait": PLAIT}
                [(name, launch)] = launches.items()
                rows = jobs.take_turn(name, launch, plan, job.ranks)
        except OutOfTime:  # at the deadline, that is no fault of the job's
            if left > JOB_SECONDS:
                self.failures[job] = f"It was stopped after {JOB_SECONDS} s."
        except (plait.Error, OSError) as error:
            self.failures[job] = str(error)
        else:
            self.turns[job].append(rows)
            self.durations[job] = time.monotonic() - started

    def results(self) -> dict[Job, list[Row]]:
        """plait's rows, set against the peers at the same number of ranks."""
        rows = {job: [row for turn in turns for row in turn] for job, turns in self.turns.items()}

        def peers(ranks: int) -> jobs.Turns:
            return {Path(j.peer).name: rows[j] for j in rows if j.peer and j.ranks == ranks}

        return {j: jobs.set_against(rows[j], peers(j.ranks)) for j in sorted(rows) if not j.peer}

    def write(self, path: Path, planned: list[Job]) -> str:
        """Return the summary."""
        results = self.results()
        processor = field("cpuinfo", "model name") or platform.machine()
        header = ["Ranks", "Threads", "Threads a core", "Arrays", "Turns", "Peers"]
        header += ["Mean", "Worst", "From 1 MiB", "Time over the limit"]
        lines = [summary(job, len(self.turns[job]), rows) for job, rows in results.items()]
        parts = [
            f"# plait {plait.__version__} on {CORES} cores of {processor}",
            "A ratio is the fastest peer's time over plait's, and a mean is geometric.",
            markdown.table(header, lines),
        ]
        if missed := [j for j in dict.fromkeys(planned) if j not in {*self.turns, *self.failures}]:
            parts.append(f"Not reached: {'; '.join(map(str, missed))}.")
        for job, why in self.failures.items():
            parts += [f"Failed: {job}.", "\n".join(f"    {line}" for line in why.splitlines())]
        details = [
            f"## {job}\n\n{markdown.grid(rows, self.plans[job.ranks])}"
            for job, rows in results.items()
        ]
        path.write_text("\n\n".join(parts + details) + "\n", encoding="utf-8")
        records = [
            {"threads": job.threads, **msgspec.to_builtins(row)}
            for job, rows in results.items()
            for row in rows
        ]
        path.with_suffix(".json").write_bytes(msgspec.json.encode(records))
        return "\n\n".join(parts)

    @property
    def went_wrong(self) -> bool:
        rows = [row for turns in self.turns.values() for turn in turns for row in turn]
        return any(row.wrong for row in rows) or any(not job.peer for job in self.failures)


def summary(job: Job, turns: int, rows: list[Row]) -> list[str]:
    def mean(smallest: int) -> float | None:
        some = [ratio for size, ratio in ratios if size >= smallest]
        return statistics.geometric_mean(some) if some else None

    ratios = [(row.bytes, row.against_the_fastest) for row in rows if row.against_the_fastest]
    worst = min((ratio for _, ratio in ratios), default=None)
    figures = [mean(0), worst, mean(SMALLEST_BYTES), report.over_the_limit(rows)]
    cells = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
    if any(row.wrong_anywhere for row in rows):
        cells = ["WRONG"] * len(cells)
    load, peers = f"{max(1, job.ranks * job.threads / CORES):.2g}", ", ".join(rows[0].against)
    return [str(job.ranks), str(job.threads), load, job.arrays, str(turns), peers or "-", *cells]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=470, help="the deadline")
    parser.add_argument("--ranks", type=int, nargs="+", default=RANKS)
    parser.add_argument("--rounds", type=int, default=5, help="the most turns of each job")
    parser.add_argument("--mpis", type=Path, default=Path("build"), help="a folder of MPIs")
    parser.add_argument("--output", type=Path, default=Path("build/scaling.md"))
    options = parser.parse_args()
    if not options.seconds > STOP_SECONDS:
        parser.error(f"--seconds must be over {STOP_SECONDS}, which stopping a job can take")
    if min(options.ranks) < 2 or options.rounds < 1:
        parser.error("it takes at least two ranks and one round")
    if options.output.suffix == ".json":
        parser.error("--output names the Markdown file; the JSON is written beside it")
    survey = Survey(options.ranks, options.seconds)
    planned = schedule(options.ranks, installed_peers(options.mpis), options.rounds)
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        text = survey.write(options.output, planned)
    except OSError as error:
        parser.error(f"cannot write {options.output}: {error.strerror}")
    for job in filter(survey.has_room_for, planned):
        survey.run(job)
        text = survey.write(options.output, planned)
    print(f"{text}\n\nEvery cell is in {options.output}.")
    return int(survey.went_wrong)


if __name__ == "__main__":
    sys.exit(main())
