"""A task farm that outlives its workers, written as for mpi4py.

    plait run -n 4 --keep-going examples/task_farm.py --kill 2

Rank 0 hands out ranges in which to count the primes. When a worker dies, its range goes to another.
"""

import argparse
import contextlib
import math
import os
import signal

import plait
from plait import mpi as MPI

TASKS = [range(start, start + 1000) for start in range(0, 20_000, 1000)]


def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


def work(comm: MPI.Comm, is_doomed: bool) -> None:
    while (task := comm.recv(source=0)) is not None:
        if is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(count_primes(task), dest=0)


def farm(comm: MPI.Comm) -> int:
    waiting, idle, total = list(TASKS), list(range(1, comm.size)), 0
    busy: dict[int, tuple[range, MPI.Request]] = {}
    while waiting or busy:
        if not idle and not busy:  # no worker is left
            return total + sum(map(count_primes, waiting))
        while waiting and idle:
            worker, task = idle.pop(), waiting.pop()
            busy[worker] = task, comm.irecv(source=worker)
            tell(comm, worker, task)
        workers = list(busy)
        try:
            index, count = MPI.Request.waitany([reply for _, reply in busy.values()])
        except plait.PeerError as error:  # only this receive has failed
            [worker] = error.ranks
            print(f"lost worker {worker}: {error}")
            waiting.append(busy.pop(worker)[0])
        else:
            total += count
            del busy[workers[index]]
            idle.append(workers[index])
    for worker in idle:
        tell(comm, worker, None)
    return total


def tell(comm: MPI.Comm, worker: int, task: range | None) -> None:
    """If the worker is dead, the receive of its reply fails too."""
    with contextlib.suppress(plait.PeerError):
        comm.send(task, dest=worker)


def main() -> None:
    parser = argparse.ArgumentParser(description="Count primes while workers are killed.")
    parser.add_argument("--kill", type=int, nargs="*", default=[], help="workers to kill")
    doomed = parser.parse_args().kill
    comm = MPI.COMM_WORLD
    if comm.rank == 0:
        print(f"{farm(comm)} primes below {TASKS[-1].stop}")
    else:
        work(comm, comm.rank in doomed)


if __name__ == "__main__":
    main()
