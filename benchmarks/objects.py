"""Calls on Python objects and scalars, beside mpi4py's, and how many times faster plait's are.

    python benchmarks/objects.py "mpiexec -bind-to core -n 2 python" [more such commands]

Each command starts an interpreter that has mpi4py, on as many ranks as --ranks. The libraries take
turns, and each row compares plait's median with that of the fastest MPI. With --huge, plait alone
moves an object of more than 4 GiB instead, and checks it.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

SECONDS, BATCHES = 0.2, 9


def calls_of(library: str) -> SimpleNamespace:
    if library == "plait":
        import plait

        g = plait.init()
        names = "broadcast_object allgather_object send_object recv_object allreduce barrier"
    else:
        from mpi4py import MPI

        g = MPI.COMM_WORLD
        names = "bcast allgather send recv allreduce Barrier"
    own = "broadcast", "allgather", "send", "recv", "allreduce", "barrier"
    methods = {key: getattr(g, name) for key, name in zip(own, names.split(), strict=True)}
    return SimpleNamespace(rank=g.rank, **methods)


def microseconds(g: SimpleNamespace, call: Callable[[], object]) -> float:
    """The slowest rank's time for a call, as the median of several batches."""

    def batch(calls: int) -> float:
        g.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return float(max(g.allgather((time.perf_counter() - start) / calls)))

    batch(2)
    calls = max(int(SECONDS / BATCHES / batch(3)), 1)
    return 1e6 * statistics.median(batch(calls) for _ in range(BATCHES))


def work(library: str) -> None:
    g = calls_of(library)
    broadcast, allgather, send, recv = g.broadcast, g.allgather, g.send, g.recv

    def there_and_back(value: Any) -> None:
        if g.rank == 0:
            send(value, 1)
            recv(source=1)
        elif g.rank == 1:
            send(recv(source=0), 0)

    values = {
        "a small dict": {"step": 1200, "loss": 0.25, "name": "resnet", "done": False},
        "a list of 1000": list(range(1000)),
        "a 1 MiB array": np.ones(1 << 20, np.uint8),
        "a 64 MiB array": np.ones(64 << 20, np.uint8),
    }
    times = {"allreduce of a float": microseconds(g, lambda: g.allreduce(1.5))}
    for name, value in values.items():
        times[f"broadcast of {name}"] = microseconds(g, lambda x=value: broadcast(x, root=0))
        times[f"allgather of {name}"] = microseconds(g, lambda x=value: allgather(x))
        times[f"round trip of {name}"] = microseconds(g, lambda x=value: there_and_back(x))
    if g.rank == 0:
        print(json.dumps(times))


def times_of(job: list[str]) -> dict[str, float]:
    output = subprocess.check_output(job, stdin=subprocess.DEVNULL, text=True)
    return json.loads(output[output.index("{") :])


def move_huge(g: Any) -> bool:
    length = (1 << 32) + 4099
    value = {"x": np.zeros(length, np.uint8)} if g.rank == 0 else None
    if value:
        value["x"][::4096] = value["x"][-1] = 7

    def is_whole(x: np.ndarray) -> bool:
        return len(x) == length and np.count_nonzero(x) == length // 4096 + 2 and x[-1] == 7

    is_right = is_whole(g.broadcast_object(value)["x"])
    if g.rank == 0:
        g.send_object(value, 1)
        return is_right
    return is_right and is_whole(g.recv_object(0)["x"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commands", nargs="*")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--huge", action="store_true")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work)
    if args.huge:
        import plait

        is_right = all(plait.spawn(move_huge, 2))
        print("it arrived whole" if is_right else "IT IS WRONG")
        sys.exit(not is_right)
    if not args.commands:
        parser.error("give a command that starts MPI's ranks")

    launcher = [sys.executable, "-m", "plait", "run", "--bind", "-n", str(args.ranks)]
    jobs = [[*launcher, __file__, "--work", "plait"]]
    jobs += [[*shlex.split(command), __file__, "--work", "mpi"] for command in args.commands]
    rounds = [list(map(times_of, jobs)) for _ in range(args.rounds)]
    print(f"{'':32}{'plait µs':>12}{'MPI µs':>12}{'ratio':>8}")
    for row in rounds[0][0]:
        own, *others = (
            statistics.median(times[row] for times in turns) for turns in zip(*rounds, strict=True)
        )
        print(f"{row:32}{own:12.2f}{min(others):12.2f}{min(others) / own:8.2f}")
    return None


if __name__ == "__main__":
    main()
