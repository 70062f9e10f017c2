"""Gloo's step time over plait's, for each workload of torch_workloads.py.

    python torch_steps.py [--ranks 2] [--rounds 5] [--only ddp_mlp,fsdp2]

The backends take turns, a job each, and a workload's time is its median over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

WORKLOADS = Path(__file__).with_name("torch_workloads.py")
BACKENDS = ("gloo", "plait")


def step_times(backend: str, ranks: int, options: list[str]) -> dict[str, float]:
    # Gloo's destructor sometimes deadlocks on the GIL. SIGTERM lets torchrun end its workers.
    torchrun = ["timeout", "180", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    placement = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    finished = subprocess.run(
        [*torchrun, *placement, WORKLOADS, "--backend", backend, *options],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        sys.exit(f"{backend} failed:\n{finished.stdout}{finished.stderr}")
    rows = [json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{")]
    return {row["name"]: row["step_ms"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, options = parser.parse_known_args()

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for backend in BACKENDS:
            for name, time in step_times(backend, arguments.ranks, options).items():
                samples[name][backend].append(time)

    print(f"{'workload':22}{'gloo ms':>10}{'plait ms':>10}{'ratio':>8}")
    for name, by_backend in samples.items():
        gloo, plait = (statistics.median(by_backend[backend]) for backend in BACKENDS)
        print(f"{name:22}{gloo:10.2f}{plait:10.2f}{gloo / plait:8.2f}")


if __name__ == "__main__":
    main()
