"""Time Adasum by turns with plait's sum and Gloo's, as one tensor and as many.

python benchmarks/adasum.py --ranks 2 --arrays shared
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import plait
from plait.algorithms import adasum
from plait.bench.plan import ARRAYS
from plait.cost import price

TURNS, TENSORS = 21, 200


def resident_mib() -> float:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return next(int(row[1]) / 1024 for row in rows if row[0] == "RssAnon:")


def work(g: plait.Group, nbytes: int, arrays: str, store: str) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=g.rank, world_size=g.size)
    data = np.random.default_rng(g.rank).standard_normal(nbytes // 4, "float32")
    copy = plait.array if arrays == "shared" else np.array
    x = copy(data)
    parts = [copy(part) for part in np.array_split(data, TENSORS)]
    before = resident_mib()
    g.allreduce(x, op="adasum")
    figures = {"extra MiB": resident_mib() - before}
    calls = {
        "sum": lambda: g.allreduce(x),
        "adasum": lambda: g.allreduce(x, op="adasum"),
        "fused": lambda: g.allreduce(parts, op="adasum"),
        "gloo": lambda: dist.all_reduce(torch.from_numpy(x)),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            targets = parts if name == "fused" else [x]
            for target, source in zip(targets, np.array_split(data, len(targets)), strict=True):
                target[:] = source
            g.barrier()
            start = time.perf_counter()
            call()
            times[name].append(g.allreduce(np.array([time.perf_counter() - start]), op="max")[0])
    dist.destroy_process_group()
    schedule = adasum.schedule(g.size)
    figures["predicted"] = price(schedule, g.topology, nbytes, shared=arrays == "shared").seconds
    return figures | {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mib", type=int, default=16)
    parser.add_argument("--arrays", choices=ARRAYS, default="ordinary")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = plait.spawn(
            work, options.ranks, options.mib << 20, options.arrays, f"{folder}/store"
        )
    t = results[0]
    print(*(f"{name} {t[name] * 1e3:.2f} ms;" for name in t if name != "extra MiB"))
    print(
        f"On {options.arrays} arrays, Adasum takes {t['adasum'] / t['sum']:.2f} of plait's sum "
        f"and {t['adasum'] / t['gloo']:.2f} of Gloo's. "
        f"As {TENSORS} tensors it takes {t['fused'] / t['adasum']:.2f} of that. "
        f"Extra memory: {max(each['extra MiB'] for each in results):.1f} MiB."
    )


if __name__ == "__main__":
    main()
