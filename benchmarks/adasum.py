"""Time Adasum by turns with plait's sum and Gloo's, as one tensor and as many.

python benchmarks/adasum.py --ranks 2 --arrays shared

Adasum must finish its dot products before it combines, so it passes over memory about twice as
often as a sum. With --optimizer, time a step of AdasumOptimizer with and without its overlap:

python benchmarks/netlab.py --hosts 2 --mbit 5000 -- python benchmarks/adasum.py --optimizer
"""

import argparse
import os
import statistics
import tempfile
import time

import numpy as np
from harness import emit, memory_mib, slowest_seconds

import plait
from plait.algorithms import adasum
from plait.bench.plan import ARRAYS
from plait.cost import price

TURNS, TENSORS = 21, 200
STEP_TURNS, LAYER = 9, (512, 1024)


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
    before = memory_mib("RssAnon")
    g.allreduce(x, op="adasum")
    figures = {"extra_mib": g.allreduce(memory_mib("RssAnon") - before, op="max")}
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
            times[name].append(slowest_seconds(g, call))
    dist.destroy_process_group()
    schedule = adasum.schedule(g.size)
    figures["price_s"] = price(schedule, g.topology, nbytes, shared=arrays == "shared").seconds
    return figures | {f"{name}_s": statistics.median(each) for name, each in times.items()}


def time_steps(mib: int, backend: str) -> None:
    """On each of the ranks that a launcher has started."""
    import torch
    import torch.distributed as dist

    from plait.torch import AdasumOptimizer

    torch.set_num_threads(1)
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    layers = [torch.nn.Parameter(torch.randn(LAYER)) for _ in range(max(mib // 2, 1))]
    for layer in layers:
        layer.grad = torch.randn(LAYER)
    optimizer = AdasumOptimizer(adamw := torch.optim.AdamW(layers))

    def step_whole() -> None:
        with adamw.register_step_post_hook(lambda *_: None):  # a hook must see one whole step
            optimizer.step()

    calls = {"adamw_s": adamw.step, "serial_s": step_whole, "overlapped_s": optimizer.step}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + STEP_TURNS):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
            times[name].append(seconds.item())
    if dist.get_rank() == 0:
        medians = {name: statistics.median(each[1:]) for name, each in times.items()}
        emit(ranks=dist.get_world_size(), mib=mib, backend=backend, **medians)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mib", type=int, help="16, or 128 with --optimizer")
    parser.add_argument("--arrays", choices=ARRAYS, default="ordinary")
    parser.add_argument("--optimizer", action="store_true", help="needs a launcher")
    parser.add_argument("--backend", default="plait", help="for --optimizer")
    options = parser.parse_args()
    if options.optimizer:
        time_steps(options.mib or 128, options.backend)
        return
    mib = options.mib or 16
    with tempfile.TemporaryDirectory() as folder:
        figures = plait.spawn(work, options.ranks, mib << 20, options.arrays, f"{folder}/store")[0]
    emit(ranks=options.ranks, mib=mib, arrays=options.arrays, tensors=TENSORS, **figures)


if __name__ == "__main__":
    main()
