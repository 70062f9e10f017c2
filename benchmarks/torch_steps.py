"""Gloo's step time over plait's, for each workload of torch_workloads.py.

    python benchmarks/torch_steps.py [--ranks 2] [--rounds 5] [--ceiling] [--only ddp_mlp,fsdp2]

The backends take turns, a job each, and a workload's time is its median over the rounds.
`--ceiling` adds the time with communication made free: see torch_ceiling.py. Times move much from
job to job, so plait's can come in under that one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from harness import emit

TIMED_OUT = 124
JOBS = {
    "gloo": ("torch_workloads.py", "gloo"),
    "plait": ("torch_workloads.py", "plait"),
    "free": ("torch_ceiling.py", "plait"),
}


def step_times(script: str, backend: str, ranks: int, options: list[str]) -> dict[str, float]:
    # Gloo's destructor sometimes deadlocks on the GIL. SIGTERM lets torchrun end its workers.
    torchrun = ["timeout", "120", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    placement = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    finished = subprocess.run(
        [*torchrun, *placement, Path(__file__).with_name(script), "--backend", backend, *options],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    rows = [json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{")]
    hung_at_the_end = backend == "gloo" and finished.returncode == TIMED_OUT and rows
    if (finished.returncode and not hung_at_the_end) or not all(row["ok"] for row in rows):
        sys.exit(f"{backend} failed:\n{finished.stdout}{finished.stderr}")
    return {row["name"]: row["step_ms"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ceiling", action="store_true")
    arguments, options = parser.parse_known_args()
    jobs = [job for job in JOBS if job != "free" or arguments.ceiling]

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for job in jobs:
            for name, time in step_times(*JOBS[job], arguments.ranks, options).items():
                samples[name][job].append(time)

    for name, by_job in samples.items():
        times = {f"{job}_ms": statistics.median(by_job[job]) for job in jobs}
        emit(workload=name, ranks=arguments.ranks, **times)


if __name__ == "__main__":
    main()
