"""What plait costs beside its calls' times: plait run -n 2 --bind benchmarks/footprint.py"""

import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import plait
from plait.cost.choice import choose
from plait.cost.tuning import Platform
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Topology


def kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def holdings() -> np.ndarray:
    gc.collect()
    counts = (len(list(Path("/proc/self", each).iterdir())) for each in ("task", "fd"))
    return np.array([kibibytes("RssAnon"), *counts])


def growth(action: Callable[[], object], times: int) -> str:
    for _ in range(times // 10):
        action()
    before = holdings()
    for _ in range(times):
        action()
    return "{:+} KiB, {:+} threads, {:+} descriptors".format(*holdings() - before)


def new_against_repeated(g: plait.Group) -> str:
    def seconds(arrays: list[np.ndarray]) -> float:
        g.barrier()
        start = time.perf_counter()
        for x in arrays:
            g.allreduce(x)
        return time.perf_counter() - start

    ratios = []
    for first in range(300, 2300, 20):
        arrays = [np.full(count, 0, "f4") for count in range(first, first + 20)]
        ratios.append(seconds(arrays) / seconds(arrays))
    return f"{statistics.median(ratios):.2f}x"


def beyond_a_gibibyte(g: plait.Group) -> str:
    x = np.ones(1 << 28, "f4")
    before = kibibytes("VmRSS")
    g.allreduce(x)
    return f"{(kibibytes('VmHWM') - before) / 1024:.1f} MiB"


def idle_share() -> str:
    start = time.process_time()
    time.sleep(3)
    return f"{(time.process_time() - start) / 3:.3%} of a core"


def choosing() -> str:
    times = []
    for topology in Topology.cluster(1024), Topology.cluster(128, 8):
        for collective in COLLECTIVES:
            start = time.perf_counter()
            choose(collective, topology, 8, platform=Platform.of(topology))
            times.append(((time.perf_counter() - start) * 1e3, collective))
    return "median {:.0f} ms, at most {:.0f} ms ({})".format(sorted(times)[10][0], *max(times))


def main() -> None:
    g, x = plait.init(), np.zeros(2)
    figures = {
        "a 1 GiB allreduce, beyond the array": beyond_a_gibibyte(g),
        "a new buffer of a new size, over a repeated call": new_against_repeated(g),
        "a million calls": growth(lambda: g.allreduce(x), 1_000_000),
        "a thousand groups": growth(lambda: g.split(0).allreduce(x), 1000),
        "an idle group": idle_share(),
    }
    if g.rank == 0:
        figures["choosing for 1,024 ranks"] = choosing()
        print(*(f"{name}: {figure}" for name, figure in figures.items()), sep="\n")
    g.barrier()


if __name__ == "__main__":
    main()
