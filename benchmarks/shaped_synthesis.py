"""Run synthesized schedules and the built-ins on shaped links, beside their prices.

    python benchmarks/shaped_synthesis.py
    python benchmarks/shaped_synthesis.py --networks ring --mbit 200 --bytes 128M

Each network is 8 hosts of netlab.py, with a link from each to each. On `ring` a broadcast is
set against what both of the root's links carry. On the others, whose links are unequal, each
collective is set against every built-in. Prices come from the links' nominal rates, with nothing
fitted, and are for calls in a row. A call is timed from a barrier to its end on the slowest rank,
and every result is checked. It all takes a quarter of an hour.

Choose links slow enough for the cores to keep up.
"""

import argparse
import itertools
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import line_rate
import netlab
import numpy as np
from harness import emit, slowest_seconds

import plait
from plait.bench.plan import parse_bytes
from plait.cost import price
from plait.cost.candidate import BuiltIn
from plait.cost.candidates import candidates
from plait.schedule import Schedule
from plait.synth import synthesize
from plait.topology import Link, Topology

HOSTS = 8
MTU = 1500
GOODPUT = (MTU - 52) / (MTU + 14)  # what the headers of TCP, IP and Ethernet leave
LATENCY = 50e-6
DGX1 = Topology.named("dgx1")


def ring(a: int, b: int) -> float:
    return float((a - b) % HOSTS in (1, HOSTS - 1))


def cube_mesh(a: int, b: int) -> float:
    """A DGX-1's double and single links, and slow ones between the other pairs."""
    link = DGX1.links.get((a, b))
    return link.bandwidth / max(each.bandwidth for each in DGX1.links.values()) if link else 1 / 8


def islands(a: int, b: int) -> float:
    """Two fast groups of four."""
    return 1 if a // 4 == b // 4 else 1 / 5


def scattered(a: int, b: int) -> float:
    return random.Random(f"{min(a, b)} {max(a, b)}").choice([1 / 8, 1 / 4, 1 / 2, 1])


NETWORKS = {each.__name__: each for each in (ring, cube_mesh, islands, scattered)}


def topology_of(name: str, mbit: float) -> Topology:
    rates = {pair: NETWORKS[name](*pair) * mbit for pair in itertools.permutations(range(HOSTS), 2)}
    links = {
        pair: Link(
            bandwidth=rate * 1e6 / 8 * GOODPUT, latency=LATENCY, burst=netlab.burst(rate, MTU)
        )
        for pair, rate in rates.items()
        if rate
    }
    return Topology(range(HOSTS), name=name, remote=None, links=links)


def calls(g: plait.Group, op: str, algorithm: Schedule | str, nbytes: int) -> Iterator[float]:
    """The seconds of one call after another."""
    x, expected = line_rate.case(g, op, nbytes // 4)
    y = np.empty_like(expected)
    call = line_rate.call_of(g, algorithm, op, x, y)
    while True:
        y[:] = x if op in ("allreduce", "broadcast") else -1
        seconds = slowest_seconds(g, call)
        if not np.array_equal(y, expected):
            raise SystemExit(f"rank {g.rank}: {algorithm} gave a wrong {op}")
        yield seconds


def time_all(folder: Path) -> None:
    """On each host."""
    # A slow link would hold acknowledgements behind 64 KiB at a time, until TCP timed out.
    netlab.sh("ip link set lab0 gso_max_segs 4")
    nbytes, rounds, runners = pickle.loads((folder / "plan").read_bytes())
    medians = {op: {} for op in runners}
    with plait.init(encrypt="off", timeout=600) as g:
        for op, algorithms in runners.items():
            for name, algorithm in algorithms.items():
                next(calls(g, op, algorithm, 256 * HOSTS))  # it connects the ranks
                times = calls(g, op, algorithm, nbytes)
                seconds = next(times)
                # The first call opens TCP's windows, and counts only if it is far behind anyway.
                if seconds < 2 * medians[op].get("synthesized", seconds):
                    seconds = statistics.median(itertools.islice(times, rounds))
                medians[op][name] = seconds
        if g.rank == 0:
            (folder / "times").write_bytes(pickle.dumps(medians))


def measured(
    topology: Topology, runners: dict, nbytes: int, options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    share: Callable[[int, int], float] = NETWORKS[topology.name]
    # Pairs without a link still exchange the empty messages of agreement and of barriers.
    rows = [[(share(a, b) or 1 / 100) * options.mbit for b in range(HOSTS)] for a in range(HOSTS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savetxt(folder / "links", rows, "%g")
        (folder / "plan").write_bytes(pickle.dumps((nbytes, options.rounds, runners)))
        lab = [netlab.__file__, f"--hosts={HOSTS}", f"--links={folder / 'links'}", "--timeout=7200"]
        worker = [sys.executable, __file__, "--worker", name]
        subprocess.run([sys.executable, *lab, "--", *worker], check=True)
        return pickle.loads((folder / "times").read_bytes())


def synthesized(op: str, topology: Topology, nbytes: int) -> Schedule:
    return synthesize(op, topology, nbytes=nbytes).schedule


def built_ins(op: str, topology: Topology) -> Iterator[BuiltIn]:
    for each in candidates(op, topology):
        if topology.name != "ring" or each.name == "chain":  # the others would leave the ring
            yield each


def compare(name: str, options: argparse.Namespace) -> None:
    topology = topology_of(name, options.mbit)
    nbytes = options.bytes or (64 << 20 if name == "ring" else 8 << 20)
    runners = {
        op: {"synthesized": synthesized(op, topology, nbytes)}
        # A laid ring has no name in a job that was not told the topology.
        | {b.name: b.schedule() if b.order else b.name for b in built_ins(op, topology)}
        for op in (["broadcast"] if name == "ring" else options.ops.split(","))
    }
    for op, times in measured(topology, runners, nbytes, options).items():
        for runner, seconds in times.items():
            figures = {
                "seconds": seconds,
                "price_s": price(runners[op][runner], topology, nbytes, collective=op).seconds,
            }
            if name == "ring":
                figures["of_both_links"] = nbytes / seconds / (2 * topology.link(0, 1).bandwidth)
            emit(network=name, mbit=options.mbit, op=op, bytes=nbytes, runner=runner, **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", default=",".join(NETWORKS))
    parser.add_argument("--ops", default="allgather,reduce_scatter,allreduce,broadcast")
    parser.add_argument("--mbit", type=float, default=40, help="of the fastest link")
    parser.add_argument("--bytes", type=parse_bytes, help="64M on the ring, and 8M elsewhere")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        time_all(options.worker)
        return
    for name in options.networks.split(","):
        compare(name, options)


if __name__ == "__main__":
    main()
