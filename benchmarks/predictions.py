"""Print docs/predictions.md: what the cost model expects of large Ethernet clusters."""

from plait.cost import explain, units
from plait.topology import Topology

HEAD = """# Predictions

These are **predictions**: nobody has run plait on such clusters.
`python benchmarks/predictions.py` prints this page from the [cost model](cost.md).

Each host has a core for each rank and one Ethernet card, on a switch that is no limit, with 20 µs
of latency and the default processor. A cell has the chosen algorithm, its time, and the share of
the bound that it reaches.
"""
CLUSTERS = ((64, 1, 10), (8, 8, 10), (128, 8, 25), (256, 16, 100))
SIZES = (8 << 10, 1 << 20, 64 << 20, 1 << 30)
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
        print("| Whole vector |", " | ".join(map(units.size, SIZES)), "|")
        print("|---" * (1 + len(SIZES)) + "|")
        for collective in COLLECTIVES:
            print(
                f"| {collective} |", " | ".join(cell(collective, n, topology) for n in SIZES), "|"
            )


if __name__ == "__main__":
    main()
