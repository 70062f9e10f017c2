"""Time how long a group takes to admit one more rank.

python benchmarks/growing.py [--ranks N ...]

The first time is that of `g.grow(1)` and a first allreduce, on the slowest member, with the
newcomer waiting. The second also has the start of the newcomer's interpreter, and its imports.
"""

import argparse
import statistics
import subprocess
import sys
import time

import numpy as np
from harness import emit

import plait

NEWCOMER = """
import sys, numpy, plait
print(flush=True)
g = plait.join(sys.argv[1], timeout=60)
g.allreduce(numpy.ones(1))
g.barrier()
"""


def admit_one(g: plait.Group, is_waiting: bool) -> float:
    g.barrier()
    start = time.perf_counter()
    if g.rank == 0:
        command = [sys.executable, "-c", NEWCOMER, g.address]
        newcomer = subprocess.Popen(command, stdout=subprocess.PIPE)
    if is_waiting:
        if g.rank == 0:
            newcomer.stdout.readline()
            time.sleep(0.1)
        g.barrier()
        start = time.perf_counter()
    with g.grow(1) as larger:
        assert larger.allreduce(np.ones(1))[0] == g.size + 1
        seconds = time.perf_counter() - start
        larger.barrier()
    if g.rank == 0:
        newcomer.communicate()
    return float(g.allreduce(np.array([seconds]), op="max")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for size in options.ranks:
        for transport in ("auto", "tcp"):
            # A new job each time: later grows would find the algorithms priced.
            waiting, starting = (
                statistics.median(
                    plait.spawn(admit_one, size, is_waiting, transport=transport)[0]
                    for _ in range(options.rounds)
                )
                for is_waiting in (True, False)
            )
            emit(ranks=size, transport=transport, grow_s=waiting, with_start_s=starting)


if __name__ == "__main__":
    main()
