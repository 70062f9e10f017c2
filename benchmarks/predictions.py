"""Print docs/predictions.md: what the cost model expects of large Ethernet clusters."""

from tables import table

from plait.cost import explain, units
from plait.topology import Topology

HEAD = """# Predictions

These are **predictions** of the [cost model](cost.md): nobody has run plait on such clusters.
`python benchmarks/predictions.py` prints this page.

Each host has a core a rank and one Ethernet card, on an unlimited switch with 20 µs of latency.
A cell has the chosen algorithm, its time, and its share of the bound.
"""
CLUSTERS = ((64, 1, 10), (128, 8, 25), (256, 16, 100))
SIZES = (8 << 10, 64 << 20)
COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall")


def cell(collective: str, nbytes: int, topology: Topology) -> str:
    name, price, *_ = explain(collective, nbytes, topology).candidates[0]
    share = price.bound.seconds / price.seconds
    return f"`{name}` {units.duration(price.seconds)}, {share:.0%}"


def main() -> None:
    print(HEAD, end="")
    for hosts, per_host, gigabits in CLUSTERS:
        topology = Topology.cluster(hosts, per_host, gigabits=gigabits)
        print(f"\n## {topology.size:,} ranks: {hosts} hosts of {per_host}, {gigabits} Gbit/s\n")
        rows = ([each, *(cell(each, n, topology) for n in SIZES)] for each in COLLECTIVES)
        print(table("|".join(["Whole vector", *map(units.size, SIZES)]), rows))


if __name__ == "__main__":
    main()
