"""Time collectives by turns on a cluster, and give each one's share of the line rate.

    python benchmarks/netlab.py --hosts 4 --mbit 1000 -- python benchmarks/line_rate.py
    PLAIT_MULTICAST=auto python benchmarks/netlab.py --hosts 8 --mbit 1000 -- \\
        python benchmarks/line_rate.py --ops allgather --runners multicast,ring,gloo

A runner is `plait` with its own choice, `clear` for the same without encryption, `gloo`, or the
name of one of plait's algorithms. The line rate is for the bytes that the busiest host must
receive. A call is timed from a barrier to its end on the slowest rank, and every result is checked.
Sent bytes are the busiest interface's own count.

Gloo does not encrypt, and its sockets have the system's congestion control, where plait's have
Reno. The hosts share this machine's cores for their ciphers. netlab.py's --loss drops UDP in the
kernel's batches, of up to 44 datagrams.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import emit

import plait
from plait.bench.plan import parse_bytes

OPS = "allreduce,allgather,reduce_scatter,alltoall,broadcast"


def values(rank: int, count: int) -> np.ndarray:
    return np.tile((np.arange(4099, dtype="float32") * (rank + 1)) % 251, count // 4099 + 1)[:count]


def case(g: plait.Group, op: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """This rank's input, and the result that it must get."""
    part = count // g.size
    inputs = [values(rank, part if op == "allgather" else count) for rank in range(g.size)]
    own = slice(g.rank * part, (g.rank + 1) * part)
    expected = {
        "allreduce": lambda: sum(inputs),
        "allgather": lambda: np.concatenate(inputs),
        "reduce_scatter": lambda: sum(each[own] for each in inputs),
        "alltoall": lambda: np.concatenate([each[own] for each in inputs]),
        "broadcast": lambda: inputs[0],
    }
    return inputs[g.rank], expected[op]()


def must_receive(g: plait.Group, op: str, nbytes: int) -> float:
    hosts = g.topology.host_count
    outside = nbytes * (hosts - 1) / hosts
    factors = {"allreduce": 2, "alltoall": g.size / hosts}
    return nbytes if op == "broadcast" else outside * factors.get(op, 1)


def call_of(g: plait.Group, runner: str, op: str, x: np.ndarray, y: np.ndarray) -> Callable:
    """The call leaves its result in `y`, which holds the input too if the call is in place."""
    in_place = op in ("allreduce", "broadcast")
    if runner != "gloo":
        method, algorithm = getattr(g, op), None if runner in ("plait", "clear") else runner
        if in_place:
            return lambda: method(y, algorithm=algorithm)
        return lambda: method(x, out=y, algorithm=algorithm)
    import torch
    import torch.distributed as dist

    given, taken = torch.from_numpy(x), torch.from_numpy(y)
    return {
        "allreduce": lambda: dist.all_reduce(taken),
        "allgather": lambda: dist.all_gather_single(taken, given),
        "reduce_scatter": lambda: dist.reduce_scatter_single(taken, given),
        "alltoall": lambda: dist.all_to_all_single(taken, given),
        "broadcast": lambda: dist.broadcast(taken, 0),
    }[op]


def bytes_sent(interface: str) -> int:
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, numbers = line.partition(":")
        if name.strip() == interface:
            return int(numbers.split()[8])
    raise SystemExit(f"there is no interface {interface}")


def compare(g: plait.Group, clear: plait.Group, op: str, options: argparse.Namespace) -> None:
    x, expected = case(g, op, options.bytes // 4)
    y = np.empty_like(expected)
    times, sent, ran = defaultdict(list), defaultdict(list), {}
    for _ in range(options.rounds + 1):  # the first makes the connections
        for runner in options.runners:
            group = clear if runner == "clear" else g
            call = call_of(group, runner, op, x, y)
            y[:] = x if op in ("allreduce", "broadcast") else -1
            before = bytes_sent(options.interface)
            g.barrier()
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
            ran[runner] = "" if runner == "gloo" else group.stats()["algorithm"]
            times[runner].append(g.allreduce(np.array([seconds]), op="max")[0])
            difference = bytes_sent(options.interface) - before
            sent[runner].append(g.allreduce(np.array([difference]), op="max")[0])
            if not np.array_equal(y, expected):
                raise SystemExit(f"rank {g.rank}: {runner} gave a wrong {op}")
    ideal = must_receive(g, op, options.bytes) * 8 / (options.mbit * 1e6)
    for runner in options.runners if g.rank == 0 else ():
        seconds = statistics.median(times[runner][1:])
        emit(
            op=op,
            hosts=g.topology.host_count,
            bytes=options.bytes,
            runner=runner,
            algorithm=ran[runner],
            seconds=seconds,
            of_line_rate=ideal / seconds,
            sent_mb=statistics.median(sent[runner][1:]) / 1e6,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", default=OPS)
    parser.add_argument("--runners", type=lambda text: text.split(","), default="plait,gloo")
    parser.add_argument("--bytes", type=parse_bytes, default="8M", help="of the whole vector")
    parser.add_argument("--mbit", type=float, default=1000, help="the line rate")
    parser.add_argument("--interface", default="lab0")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if "gloo" in options.runners:
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch.distributed as dist

        dist.init_process_group("gloo")
    with plait.init() as g, plait.init(encrypt="off") as clear:
        for op in options.ops.split(","):
            compare(g, clear, op, options)
        if (counters := g.stats()["multicast"])["sent"] and g.rank == 0:
            print("rank 0's datagrams:", counters)
    if "gloo" in options.runners:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
