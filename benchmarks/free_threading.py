"""Count small allreduces a second, from one thread and from several with a group each.

    python benchmarks/free_threading.py [--ranks N] [--threads N ...] [--json]

The threads' groups are subgroups of one job, which share its engine, or jobs of their own. A
figure is one rank's sum over its threads, and the best of several runs. Threads can only gain on
a Python without the GIL, and with a core for each thread of each rank.
"""

import argparse
import json
import os
import platform
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import plait

RUNS = 5


def own_job(g: plait.Group) -> plait.Group:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = g.broadcast(free.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    return plait.init(rank=g.rank, size=g.size)


def calls_a_second(groups: list[plait.Group], calls: int) -> float:
    start = threading.Barrier(len(groups))

    def run(group: plait.Group) -> tuple[float, float]:
        x, out = np.ones(2, np.float32), np.empty(2, np.float32)
        group.allreduce(x, out=out)
        start.wait()
        began = time.perf_counter()
        for _ in range(calls):
            group.allreduce(x, out=out)
        ended = time.perf_counter()
        assert (out == group.size).all()
        return began, ended

    with ThreadPoolExecutor(len(groups)) as pool:
        beginnings, ends = zip(*pool.map(run, groups), strict=True)
    return len(groups) * calls / (max(ends) - min(beginnings))


def measure(g: plait.Group, thread_counts: list[int], calls: int) -> dict[str, dict[int, int]]:
    rates = {}
    for name, make in ("subgroups", lambda: g.split(0)), ("jobs", lambda: own_job(g)):
        groups = [make() for _ in range(max(thread_counts))]
        rates[name] = {
            count: round(max(calls_a_second(groups[:count], calls) for _ in range(RUNS)))
            for count in thread_counts
        }
        for group in groups:
            group.close()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--calls", type=int, default=200_000, help="of each thread in a run")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    rates = plait.spawn(measure, options.ranks, options.threads, options.calls)[0]
    facts = {
        "python": platform.python_version(),
        "gil": getattr(sys, "_is_gil_enabled", lambda: True)(),
        "cores": len(os.sched_getaffinity(0)),
        "ranks": options.ranks,
    }
    if options.json:
        print(json.dumps(facts | {"calls_a_second": rates}))
        return
    print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    for name, by_count in rates.items():
        for count, rate in by_count.items():
            print(f"{name:>9}, threads: {count}: {rate:>10,} calls a second")


if __name__ == "__main__":
    main()
