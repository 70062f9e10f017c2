"""Time resharding by turns with DTensor on Gloo, and set the times beside their prices.

    python benchmarks/resharding.py --mesh 2x2 [--cold]

The array is 2048 by 2048 float32. malloc recycles large blocks, or with --cold gives new pages.
"""

import argparse
import ctypes
import logging
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import plait
from plait.calibration import calibrate
from plait.sharding import Layout, plan, reshard
from plait.topology import Topology

SHAPE, TURNS = (2048, 2048), 11
CASES = {
    1: "S0>R S1>R S0>S1 S1>S0 P>S0 P>S1 P>R",
    2: "S0,S0>R,R S0,S1>R,R S0,S0>S0,R S0,S0>R,S0 S0,R>R,S0 S0,S1>S1,S0 S0,S0>S1,S1 "
    "S0,S0>S0,S1 S0,R>S1,R S0,P>S0,S1 P,R>R,S0 P,P>S0,S0 P,P>S0,S1 P,P>R,R",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def status_mib(key: str) -> float:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return next(int(row[1]) / 1024 for row in rows if row[0] == f"{key}:")


def work(g: plait.Group, mesh_shape: tuple[int, ...], cold: bool, store: str) -> list[dict]:
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    def worst(value: float) -> float:
        return float(g.allreduce(np.array([value]), op="max")[0])

    logging.disable(logging.WARNING)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=g.rank, world_size=g.size)
    mesh, topology = init_device_mesh("cpu", mesh_shape), calibrate(g)
    kinds = {"R": Replicate(), "P": Partial(), "S0": Shard(0), "S1": Shard(1)}
    whole = (np.arange(math.prod(SHAPE)) % 65521).astype("float32").reshape(SHAPE)
    libc, rows = ctypes.CDLL(None), []
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 17)
    for name in CASES[len(mesh_shape)].split():
        sides = name.split(">")
        src, dst = (Layout(mesh_shape, side) for side in sides)
        before, after = ([kinds[each] for each in side.split(",")] for side in sides)
        local = torch.from_numpy(src.part(whole, g.rank)).contiguous()
        spread = DTensor.from_local(local, mesh, before)
        calls = {
            "plait": lambda x=local, src=src, dst=dst: reshard(g, x, SHAPE, src, dst),
            "dtensor": lambda x=spread, to=after: x.redistribute(mesh, to).to_local(),
        }
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        resident = status_mib("VmRSS")
        result = calls["plait"]()
        extra = worst(status_mib("VmHWM") - resident - result.nbytes / 2**20)
        assert torch.equal(result, calls["dtensor"]()), name
        price = plan(SHAPE, "float32", src, dst).price(topology, fresh=cold).seconds
        rows.append({"case": name, "extra": extra, "price": price, "calls": calls})
    if not cold:
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    for columns in ({"plait": "plait", "dtensor": "dtensor"}, {"alone": "plait"}):
        for row in rows * (TURNS + 2):
            for column, name in columns.items():
                g.barrier()
                start = time.perf_counter()
                row["calls"][name]()
                row.setdefault(column, []).append(worst(time.perf_counter() - start))
    dist.destroy_process_group()
    for row in rows:
        del row["calls"]
        row |= {name: statistics.median(row[name][2:]) for name in ("plait", "dtensor", "alone")}
    return rows


def time_planning() -> None:
    topology = Topology.cluster(128, 8)
    line = [((1024,), case) for case in CASES[1].split()]
    for mesh, case in [*line, *(((32, 32), case) for case in CASES[2].split())]:
        times = []
        for rows in range(4096, 4096 + 7 * 1024, 1024):  # a new shape is not in the cache
            start = time.perf_counter()
            whole = plan((rows, 4096), "float32", *(Layout(mesh, side) for side in case.split(">")))
            whole.share(5, whole.method(topology))
            times.append(time.perf_counter() - start)
        print(f"{mesh} {case}: {statistics.median(times) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mesh", default="2x2")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--planning", action="store_true", help="time one rank's plan of 1,024")
    options = parser.parse_args()
    if options.planning:
        time_planning()
        return
    mesh = tuple(map(int, options.mesh.split("x")))
    with tempfile.TemporaryDirectory() as folder:
        rows = plait.spawn(work, math.prod(mesh), mesh, options.cold, f"{folder}/store")[0]
    print("| Case | plait, ms | Predicted | DTensor on Gloo | Ratio |\n|---|---|---|---|---|")
    for row in rows:
        times = " | ".join(f"{row[name] * 1e3:.1f}" for name in ("plait", "price", "dtensor"))
        print(
            f"| {row['case'].replace('>', ' → ')} | {times} | {row['dtensor'] / row['plait']:.1f} |"
        )
    ratios = [row["dtensor"] / row["plait"] for row in rows]
    ranked = [np.argsort(np.argsort([row[name] for row in rows])) for name in ("plait", "price")]
    print(
        f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}; "
        f"rank correlation {np.corrcoef(*ranked)[0, 1]:.2f}; "
        f"at most {max(row['extra'] for row in rows):.1f} MiB beyond the output"
    )
    for column, turns in [("plait", "DTensor's"), ("alone", "the other cases alone")]:
        errors = [row["price"] / row[column] - 1 for row in rows]
        print(
            f"by turns with {turns}, the prices' median error is "
            f"{statistics.median(map(abs, errors)):.0%}, "
            f"from {min(errors):+.0%} to {max(errors):+.0%}"
        )


if __name__ == "__main__":
    main()
