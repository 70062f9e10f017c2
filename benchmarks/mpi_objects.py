"""Time plait.mpi's calls beside mpi4py's, on objects and on buffers, by turns in one job.

    mpiexec -bind-to core -n 2 python benchmarks/mpi_objects.py

Each broadcast changes its root and has a barrier after it, so that none can overlap.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import emit
from mpi4py import MPI

from plait import mpi

SECONDS_A_ROUND = 0.05
Call = Callable[[Any, int], object]  # of a communicator, and the turn


def broadcast(obj: object) -> Call:
    def call(comm: Any, turn: int) -> None:
        comm.bcast(obj, turn & 1)
        comm.Barrier()

    return call


def calls(rank: int, size: int) -> dict[str, Call]:
    small = {"step": 7, "loss": 0.25, "name": "run", "shape": (3, 4)}
    large, long, total = np.ones(8 << 20), np.ones(1 << 17), np.ones(1 << 17)
    x, y, every, counts = np.ones(8), np.ones(8), np.ones(8 * size), [8] * size
    after, before = (rank + 1) % size, (rank - 1) % size
    return {
        "bcast, small dict": broadcast(small),
        "allgather, small dict": lambda comm, turn: comm.allgather(small),
        "bcast, 64 MiB array": broadcast(large),
        "allgather, 64 MiB array": lambda comm, turn: comm.allgather(large),
        "allreduce, float": lambda comm, turn: comm.allreduce(0.5),
        "gather, float": lambda comm, turn: comm.gather(0.5, turn & 1),
        "send and recv, float": lambda comm, turn: (comm.send(0.5, after), comm.recv()),
        "Send and Recv, 64 B": lambda comm, turn: (comm.Send(x, after), comm.Recv(y, before)),
        "Sendrecv, 64 B": lambda comm, turn: comm.Sendrecv(x, after, 0, y, before),
        "Irecv and Isend, 64 B": lambda comm, turn: [
            request.Wait() for request in (comm.Irecv(y, before), comm.Isend(x, after))
        ],
        "Allreduce, 64 B": lambda comm, turn: comm.Allreduce(x, y),
        "Allreduce, 1 MiB": lambda comm, turn: comm.Allreduce(long, total),
        "Iallreduce, 64 B": lambda comm, turn: comm.Iallreduce(x, y).Wait(),
        "Gatherv, 64 B": lambda comm, turn: comm.Gatherv(x, [every, counts], turn & 1),
        "Allgatherv, 64 B": lambda comm, turn: comm.Allgatherv(x, [every, counts]),
    }


def seconds(comm: Any, call: Call, times: int) -> float:
    comm.Barrier()
    start = time.perf_counter()
    for turn in range(times):
        call(comm, turn)
    return max(comm.allgather(time.perf_counter() - start)) / times


def compare(name: str, call: Call, rounds: int) -> None:
    worlds = mpi.COMM_WORLD, MPI.COMM_WORLD
    slowest = max(seconds(world, call, 2) and seconds(world, call, 2) for world in worlds)
    times = max(2, int(SECONDS_A_ROUND / slowest))
    turns = [[seconds(world, call, times) for world in worlds] for _ in range(rounds)]
    ours, theirs = (1e6 * statistics.median(each) for each in zip(*turns, strict=True))
    if mpi.COMM_WORLD.rank == 0:
        vendor, version = MPI.get_vendor()
        emit(call=name, time_us=ours, peers={f"{vendor} {'.'.join(map(str, version))}": theirs})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    options, world = parser.parse_args(), mpi.COMM_WORLD
    if world.size < 2 or MPI is mpi:
        parser.error("start it with mpiexec, on two ranks or more")
    for name, call in calls(world.rank, world.size).items():
        compare(name, call, options.rounds)


if __name__ == "__main__":
    main()
