"""A small `dist.all_reduce` on plait, beside the same call on a Python group that does nothing.

    plait run -n 2 --bind benchmarks/torch_small_call.py

The idle group makes a work for each call, as any backend must, and the two take turns.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from harness import emit

CALLS = 5000


class IdleWork(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class IdleGroup(dist.ProcessGroup):
    def allreduce(self, tensors: object, opts: object = None) -> dist.Work:
        return IdleWork()


def microseconds(x: torch.Tensor, group: dist.ProcessGroup) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(x, group=group)
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=41)
    options = parser.parse_args()
    dist.init_process_group("plait")
    groups = dist.group.WORLD, IdleGroup(dist.get_rank(), dist.get_world_size())
    for count in (2, 256):
        x = torch.zeros(count)
        turns = [[microseconds(x, group) for group in groups] for _ in range(options.turns)]
        plait, idle = map(statistics.median, zip(*turns, strict=True))
        if dist.get_rank() == 0:
            emit(bytes=x.nbytes, plait_us=plait, idle_us=idle)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
