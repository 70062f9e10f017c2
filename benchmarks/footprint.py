"""What starting, waiting and keeping plait cost, beside its calls' times.

    plait run -n 2 --bind benchmarks/footprint.py

The import is timed after NumPy's, in new interpreters. A wait is for a rank that comes half a
second late; in a collective's first call it includes pricing the algorithms. Growth is counted
after a tenth as many calls or groups have warmed the allocator.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import emit, memory_mib, slowest_seconds

import plait

IMPORT = "import numpy, time; t = time.perf_counter(); import plait; print(time.perf_counter() - t)"


def of_all_ranks(g: plait.Group, value: float) -> np.ndarray:
    return g.allgather(np.array([value]))


def import_seconds() -> float:
    command = [sys.executable, "-c", IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def share_of_a_core(action: Callable[[], object]) -> float:
    cpu, wall = time.process_time(), time.perf_counter()
    action()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def waiting_share(g: plait.Group) -> float:
    def wait() -> None:
        if g.rank == 0:
            time.sleep(0.5)
        g.allreduce(x)

    x = np.ones(2, "f4")
    of_all_ranks(g, 0.0)
    return of_all_ranks(g, share_of_a_core(wait)).max()


def holdings() -> np.ndarray:
    gc.collect()
    counts = (len(list(Path("/proc/self", each).iterdir())) for each in ("task", "fd"))
    return np.array([round(1024 * memory_mib("RssAnon")), *counts])


def growth(action: Callable[[], object], times: int) -> dict[str, int]:
    for _ in range(times // 10):
        action()
    before = holdings()
    for _ in range(times):
        action()
    kib, threads, descriptors = (holdings() - before).tolist()
    return {"times": times, "kib": kib, "threads": threads, "descriptors": descriptors}


def new_over_repeated(g: plait.Group) -> float:
    """The time of a call on a new buffer of a new size, over that of the same call again."""

    def seconds(arrays: list[np.ndarray]) -> float:
        return slowest_seconds(g, lambda: [g.allreduce(x) for x in arrays])

    ratios = []
    for first in range(300, 2300, 20):
        arrays = [np.full(count, 0, "f4") for count in range(first, first + 20)]
        ratios.append(seconds(arrays) / seconds(arrays))
    return statistics.median(ratios)


def mib_beyond_a_gibibyte(g: plait.Group) -> float:
    x = np.ones(1 << 28, "f4")
    before = memory_mib("VmRSS")
    g.allreduce(x)
    return memory_mib("VmHWM") - before


def longest_choice_seconds() -> float:
    """For 1,024 ranks, over all collectives."""
    # Not imported earlier, which would shorten the first call.
    from plait.cost.choice import choose
    from plait.cost.tuning import Platform
    from plait.schedule.collectives import COLLECTIVES
    from plait.topology import Topology

    times = []
    for topology in Topology.cluster(1024), Topology.cluster(128, 8):
        for collective in COLLECTIVES:
            start = time.perf_counter()
            choose(collective, topology, 8, platform=Platform.of(topology))
            times.append(time.perf_counter() - start)
    return max(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--groups", type=int, default=1000)
    options, x = parser.parse_args(), np.zeros(2)
    start = time.perf_counter()
    g = plait.init()
    of_all_ranks(g, 0.0)
    figures = {
        # The last rank to arrive waited for nobody.
        "first_result_s": of_all_ranks(g, time.perf_counter() - start).min(),
        "first_wait_share": waiting_share(g),
        "wait_share": waiting_share(g),
        "mib_beyond_a_gib": mib_beyond_a_gibibyte(g),
        "new_over_repeated": new_over_repeated(g),
        "calls": growth(lambda: g.allreduce(x), options.calls),
        "groups": growth(lambda: g.split(0).allreduce(x), options.groups),
        "idle_share": share_of_a_core(lambda: time.sleep(3)),
    }
    if g.rank == 0:
        emit(**figures, import_s=import_seconds(), longest_choice_s=longest_choice_seconds())
    g.barrier()


if __name__ == "__main__":
    main()
