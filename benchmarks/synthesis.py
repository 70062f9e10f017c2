"""Time the synthesis of the rows of Cai et al. (PPoPP 2021), on relabelled topologies too.

    python benchmarks/synthesis.py [--relabel SEED]
    python benchmarks/synthesis.py --tables TOPOLOGY ... [--op OP ...]

The Gigabyte Z52 is a ring of eight. Times include the bounds and the verifier, but no import.
A row is chunks, steps and rounds. The exit status is 1 if one is not solved, or not proved
infeasible, as the paper has it.
"""

import argparse
import random
import resource
import time

from harness import emit

from plait.formats import load_topology
from plait.synth import synthesize
from plait.topology import Topology

GATHERS = "1,2,2 2,3,3 3,4,4 4,5,5 5,6,6 6,7,7 6,3,7 2,2,3"
ROWS = {
    ("dgx1", "allgather reduce_scatter gather scatter"): GATHERS,
    ("dgx1", "allreduce"): "8,4,4 16,6,6 24,8,8 32,10,10 40,12,12 48,14,14 48,6,14 16,4,6",
    ("dgx1", "broadcast reduce"): "2,2,2 6,3,3 12,4,4 18,5,5 6,3,5",
    ("dgx1", "alltoall"): "8,3,3 8,2,3 24,8,8 24,2,8",
    ("ring:8", "allgather reduce_scatter"): "1,4,4 2,7,7 2,4,7",
    ("ring:8", "allreduce"): "8,8,8 16,14,14 16,8,14",
    ("ring:8", "broadcast reduce"): "2,4,4 4,5,5 6,6,6 8,7,7 10,8,8",
    ("ring:8", "gather scatter"): "1,4,4 2,4,7",
    ("ring:8", "alltoall"): "8,4,8",
}
INFEASIBLE = {("dgx1", "allgather"): "2,2,2 3,2,4 6,2,7", ("dgx1", "alltoall"): "8,2,2"}


def relabelled(name: str, seed: int | None) -> tuple[Topology, int]:
    """With the new number of rank 0."""
    topology = Topology.named(name)
    order = list(range(topology.size))
    if seed is not None:
        random.Random(seed).shuffle(order)
    return topology.restricted(order), order.index(0)


def time_rows(table: dict[tuple[str, str], str], expected: str, seed: int | None) -> None:
    for (name, collectives), rows in table.items():
        topology, root = relabelled(name, seed)
        for collective in collectives.split():
            for row in rows.split():
                chunks, steps, rounds = map(int, row.split(","))
                start = time.perf_counter()
                result = synthesize(
                    collective, topology, chunks=chunks, steps=steps, rounds=rounds, root=root
                )
                seconds = time.perf_counter() - start
                if result.status != expected:
                    raise SystemExit(
                        f"{name} {collective} ({row}): {result.status}, not {expected}"
                    )
                emit(topology=name, op=collective, row=row, status=expected, seconds=seconds)


def time_tables(names: list[str], collectives: list[str]) -> None:
    """The share of the bound at 16 GiB. Times include the verifier and the prices."""
    for name in names:
        for collective in collectives:
            start = time.perf_counter()
            topology = load_topology(name)
            result = synthesize(collective, topology, nbytes=16 << 30)
            seconds = time.perf_counter() - start
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            emit(
                topology=name,
                ranks=topology.size,
                op=collective,
                of_bound=result.bound.seconds / result.seconds,
                seconds=seconds,
                peak_gb_so_far=peak,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--relabel", type=int, metavar="SEED", help="shuffle the ranks first")
    parser.add_argument("--tables", nargs="+", metavar="TOPOLOGY", help="names or files instead")
    parser.add_argument("--op", nargs="+", default=["allgather", "reduce_scatter"])
    options = parser.parse_args()
    if options.tables:
        time_tables(options.tables, options.op)
        return
    time_rows(ROWS, "found", options.relabel)
    time_rows(INFEASIBLE, "infeasible", options.relabel)


if __name__ == "__main__":
    main()
