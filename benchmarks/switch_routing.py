"""How near the cost model's routing over switches comes to the best, and how long it takes.

    python benchmarks/switch_routing.py [NAME|FILE ...]

The traffic is made by walking random ways until the links are full, as a tree packing fills them.
So the best routing keeps its busiest link busy for at most one second, and 100% is the aim.
"""

import random
import sys
import time
from collections import Counter, defaultdict

import numpy as np

from plait.cost.balance import Balance
from plait.formats import load_topology
from plait.topology.network import Traffic

NAMES = ("rails:2x8x2", "rails:16x8x2", "rails:128x8x2", "fattree:8", "dragonfly:9x4x2")
WALKS_A_RANK = 60


def filling(network, chance):
    left, sent, onward = network.bandwidths.copy(), Counter(), defaultdict(list)
    for edge, tail in enumerate(network.tails.tolist()):
        onward[tail].append(edge)
    for _ in range(WALKS_A_RANK * network.ranks):
        nodes, way = [chance.randrange(network.ranks)], []
        while not way or nodes[-1] >= network.ranks:
            free = [e for e in onward[nodes[-1]] if left[e] > 1 and network.heads[e] not in nodes]
            if not free:
                break
            way.append(chance.choice(free))
            nodes.append(int(network.heads[way[-1]]))
        else:
            amount = min(left[way].min(), network.bandwidths[way].min() / chance.randint(2, 5))
            if amount < np.inf:
                left[way] -= amount
                sent[nodes[0], nodes[-1]] += amount
    return Traffic(*np.array(list(sent)).T, np.array(list(sent.values())))


def main():
    print(f"{'topology':32}{'ranks':>6}{'pairs':>7}{'usual ways':>12}{'balanced':>10}{'time':>9}")
    for name in sys.argv[1:] or NAMES:
        topology = load_topology(name)
        network, ways = topology.network(), topology.ways
        traffic = filling(network, random.Random(1))
        began = time.perf_counter()
        balanced = Balance(ways, traffic).totals
        seconds = time.perf_counter() - began
        usual = ways.spread(traffic, traffic.sources).sum(0)
        before, after = (1 / (each / network.bandwidths).max() for each in (usual, balanced))
        counts = f"{topology.size:6}{len(traffic.amounts):7}"
        print(f"{topology.name[:31]:32}{counts}{before:12.1%}{after:10.1%}{seconds:7.2f} s")


if __name__ == "__main__":
    main()
