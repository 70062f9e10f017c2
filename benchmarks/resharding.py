"""Time resharding by turns with DTensor on Gloo, and set the times beside their prices.

    python benchmarks/resharding.py --mesh 2x2 [--cold]

The array is 2048 by 2048 float32. malloc recycles large blocks, or with --cold gives new pages.
Where ranks outnumber cores, plait is slower right after a call on Gloo. So `alone_s`, which the
price should meet, is from turns with the other cases alone.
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
from harness import emit, memory_mib, slowest_seconds

import plait
from plait.calibration import calibrate
from plait.sharding import Layout, plan, reshard
from plait.topology import Topology

SHAPE = (2048, 2048)
CASES = {
    1: "S0>R S1>R S0>S1 S1>S0 P>S0 P>S1 P>R",
    2: "S0,S0>R,R S0,S1>R,R S0,S0>S0,R S0,S0>R,S0 S0,R>R,S0 S0,S1>S1,S0 S0,S0>S1,S1 "
    "S0,S0>S0,S1 S0,R>S1,R S0,P>S0,S1 P,R>R,S0 P,P>S0,S0 P,P>S0,S1 P,P>R,R",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def work(
    g: plait.Group, mesh_shape: tuple[int, ...], cold: bool, turns: int, store: str
) -> list[dict]:
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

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
        resident = memory_mib("VmRSS")
        result = calls["plait"]()
        extra = g.allreduce(memory_mib("VmHWM") - resident - result.nbytes / 2**20, op="max")
        assert torch.equal(result, calls["dtensor"]()), name
        price = plan(SHAPE, "float32", src, dst).price(topology, fresh=cold).seconds
        rows.append({"case": name, "extra_mib": extra, "price_s": price, "calls": calls})
    if not cold:
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    for columns in ({"plait_s": "plait", "dtensor_s": "dtensor"}, {"alone_s": "plait"}):
        for row in rows * (turns + 2):
            for column, name in columns.items():
                row.setdefault(column, []).append(slowest_seconds(g, row["calls"][name]))
    dist.destroy_process_group()
    for row in rows:
        del row["calls"]
        for column in ("plait_s", "dtensor_s", "alone_s"):
            row[column] = statistics.median(row[column][2:])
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
        emit(mesh="x".join(map(str, mesh)), case=case, planning_s=statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mesh", default="2x2")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--planning", action="store_true", help="time one rank's plan of 1,024")
    options = parser.parse_args()
    if options.planning:
        time_planning()
        return
    mesh = tuple(map(int, options.mesh.split("x")))
    with tempfile.TemporaryDirectory() as folder:
        arguments = mesh, options.cold, options.turns, f"{folder}/store"
        for row in plait.spawn(work, math.prod(mesh), *arguments)[0]:
            emit(mesh=options.mesh, **row)


if __name__ == "__main__":
    main()
