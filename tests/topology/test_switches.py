"""Topologies with switches: their families, their graphs, their groups and their prices."""

import itertools
import math
import random

import networkx as nx
import numpy as np
import pytest
from scipy.optimize import linprog
from support.cases import Case, check

import plait
from plait import algorithms
from plait.cost import explain, price
from plait.cost.balance import Balance
from plait.cost.bounds import bottleneck
from plait.cost.candidates import named
from plait.cost.model import Profile
from plait.formats import load_topology
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Link, Processor, Shared, Topology
from plait.topology.network import Traffic
from plait.topology.parts import NO_PROCESSOR_LIMITS, both_ways
from plait.topology.widths import Widths


def graph_of(network):
    graph = nx.DiGraph()
    for tail, head, bandwidth in zip(network.tails, network.heads, network.bandwidths, strict=True):
        graph.add_edge(tail, head, **{"capacity": round(bandwidth)} if bandwidth < math.inf else {})
    return graph


def random_cluster(seed):
    chance = random.Random(seed)
    size, switches = chance.randint(3, 6), [f"s{n}" for n in range(chance.randint(2, 4))]
    cables = [(rank, chance.choice(switches)) for rank in range(size)]
    cables += itertools.pairwise(switches)
    links = both_ways({ends: Link(1e-6, chance.randint(1, 8) * 1e9) for ends in cables})
    for _ in range(8):
        ends = tuple(chance.sample([*range(size), *switches], 2))
        links[ends] = Link(1e-6, chance.randint(1, 8) * 1e9)
    return Topology.of_links(links)


@pytest.mark.parametrize(
    ("name", "ranks", "switches", "cables", "allgather"),
    [
        ("rails:2x8x2", 16, 4, 32, 325e9 * 16 / 15),
        ("rails:4x4:link=100Gbit/s:box=50GB/s", 16, 8, 32, 50e9 * 16 / 12),
        ("fattree:4", 16, 20, 48, 12.5e9 * 16 / 15),
        ("fattree:2x4x1:uplink=1GB/s", 8, 3, 10, 2e9),
        ("dragonfly:3x2x2:uplink=1GB/s", 12, 6, 18, 2e9 * 12 / 8),
        ("mesh:2x3x4:link=1GB/s", 24, 0, 46, 3e9 * 24 / 23),
        ("torus:3x3x3x3:link=1GB/s", 81, 0, 324, 8e9 * 81 / 80),
        ("switch:4:link=1GB/s", 4, 1, 4, 1e9 * 4 / 3),
    ],
)
def test_families(name, ranks, switches, cables, allgather):
    topology = Topology.named(name)
    assert (topology.size, len(topology.switches)) == (ranks, switches)
    assert (len(topology.links), topology.processor) == (2 * cables, NO_PROCESSOR_LIMITS)
    assert 1 / bottleneck("allgather", topology).seconds_a_byte == pytest.approx(allgather)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rails:4", "as in rails:4x8"),
        ("rails:2x2x3", "at most 2 rails"),
        ("fattree:5", "even number"),
        ("fattree:4x4x999999999", "131,072 links"),
        ("mesh:4x4:link=25", "needs a unit"),
        ("mesh:4x4:uplink=1GB/s", "its options are link, latency"),
        ("dgx1:link=1GB/s", "takes none"),
    ],
)
def test_bad_families(name, words):
    with pytest.raises(plait.UsageError, match=words):
        Topology.named(name)


def test_the_graph_of_a_topology_without_switches():
    racks = [Shared("up", {0, 1}, {2, 3}, 3e8), Shared("down", {2, 3}, {0, 1}, 2e8)]
    for topology, flows in [
        (Topology([0, 0, 1, 1], card=1e9), {(0, 2): 1e9}),
        (Topology(range(4), remote=Link(0, 1e8)), {(0, 1): 3e8}),
        (Topology(range(4), card=1e9, shared=racks), {(0, 1): 1e9, (0, 3): 3e8, (2, 1): 2e8}),
        (Topology(range(200), remote=Link(0, 1e6)), {(0, 1): 199e6}),
    ]:
        graph = graph_of(topology.network())
        assert {pair: nx.maximum_flow_value(graph, *pair) for pair in flows} == flows
    assert len(Topology.named("cluster:128x8").network().tails) < 5000


def test_no_default_core_hides_a_fast_link():
    fast = Topology([0, 0, 0, 1], local=Link(1e-6, 300e9), remote=Link(1e-6, 25e9))
    assert fast.processor == NO_PROCESSOR_LIMITS
    assert not any("core" in each.name for each in Widths.of(fast).switches)
    assert Topology(range(4), remote=Link(1e-6, 1e9)).processor == Processor()
    assert fast.replace(processor=Processor()).processor == Processor()


def test_from_networkx():
    grid = Topology.from_networkx(nx.grid_2d_graph(2, 3), bandwidth="8 Gbit/s", latency="1 us")
    assert grid.links == Topology.named("mesh:2x3:link=1GB/s").links
    graph = nx.MultiGraph([("a", "hub"), ("a", "hub"), ("hub", "b", {"bandwidth": 5e9})])
    star = Topology.from_networkx(graph, ranks=["b", "a"], bandwidth=1e9)
    assert star.links == both_ways({(0, "hub"): Link(0, 5e9), (1, "hub"): Link(0, 2e9)})
    with pytest.raises(plait.UsageError, match="from 'a' to 'hub': expected a bandwidth"):
        Topology.from_networkx(graph, ranks=["b", "a"])
    with pytest.raises(plait.UsageError, match="no links lead from rank 1 to rank 0"):
        Topology.from_networkx(nx.DiGraph([(0, 1)]), bandwidth=1e9)


def test_a_subgroup_keeps_the_switches_and_the_relays_that_it_needs():
    rails = Topology.named("rails:2x2")
    assert (rails.link(0, 2), rails.link(0, 3), len(rails.route(0, 3))) == (
        (2e-6, 25e9, 0),
        None,
        3,
    )
    assert rails.restricted([3, 1]).switches == ("rail1",)
    assert rails.restricted([0, 3]).link(0, 1) == (4e-6, 25e9, 0)


def least_congestion(network, traffic):
    """By a linear program over every way that passes only switches."""
    graph, edges = graph_of(network), list(zip(network.tails, network.heads, strict=True))
    columns = []
    for pair, (source, target, amount) in enumerate(zip(*traffic, strict=True)):
        allowed = graph.subgraph([source, target, *range(network.ranks, network.nodes)])
        for way in nx.all_simple_edge_paths(allowed, source, target):
            busy = np.array([edge in way for edge in edges]) * amount / network.bandwidths
            columns.append([*busy, *(np.arange(len(traffic.amounts)) == pair)])
    matrix = np.array([*columns, [-1] * len(edges) + [0] * len(traffic.amounts)]).T
    busy, whole = np.split(matrix, [len(edges)])
    costs = [0] * len(columns) + [1]
    return linprog(costs, busy, np.zeros(len(busy)), whole, np.ones(len(whole))).fun


def test_traffic_is_spread_as_well_as_it_can_be():
    gains = []
    for seed in range(20):
        topology, chance = random_cluster(seed), np.random.default_rng(seed)
        network, pairs = topology.network(), np.nonzero(1 - np.eye(topology.size))
        traffic = Traffic(*pairs, chance.integers(0, 4, len(pairs[0])) * 1e9)
        balance = Balance(topology.ways, traffic)
        shares = balance.shares().toarray()
        leaving = np.eye(network.nodes)[network.tails] - np.eye(network.nodes)[network.heads]
        ends = np.eye(network.nodes)[pairs[0]] - np.eye(network.nodes)[pairs[1]]
        assert shares.min() >= 0 and np.allclose(shares @ leaving, ends)
        assert np.allclose(traffic.amounts @ shares, balance.totals, atol=1)
        busiest = (balance.totals / network.bandwidths).max()
        assert busiest == pytest.approx(least_congestion(network, traffic), rel=0.003), seed
        usual = topology.ways.spread(traffic, traffic.sources).sum(0) / network.bandwidths
        gains.append(usual.max() / busiest)
    assert max(gains) > 1.5


def test_no_price_is_below_the_bound():
    for seed, collective in enumerate(name for name in COLLECTIVES if name != "barrier"):
        topology = random_cluster(seed)
        for name in algorithms.names(collective):
            priced = price(name, topology, 1 << 30, collective=collective, root=1)
            assert priced.seconds >= priced.bound.seconds > 0, (collective, name)


def test_many_ranks_load_the_real_links():
    topology = Topology.named("fattree:9x8x1")
    candidate = named("bruck", "allgather", topology)
    sampled, whole = (Profile(candidate, topology, all_ranks=b).wires() for b in (False, True))
    assert {w: load.chunks for w, load in sampled.items()} == pytest.approx(
        {w: load.chunks for w, load in whole.items()}
    )
    assert "spine0" in next(iter(sampled)).name


def test_a_job_runs_on_a_link_table(launch, tmp_path):
    rows = [f"{r},box{r // 2},300 GB/s\n{r},rail{r % 2},25 GB/s" for r in range(4)]
    (path := tmp_path / "boxes.csv").write_text("\n".join(["from,to,bandwidth", *rows]))

    def work(g):
        for count in (1, 300_000):
            assert g.allreduce(x := np.ones(count, "f4")).min() == 4
            assert g.stats()["algorithm"] == explain("allreduce", x.nbytes, g.topology).chosen
        check(g, [Case("broadcast", (1001,), root=3), Case("allgather", (1001,))])
        across = g.subgroup([0, 3] if g.rank in (0, 3) else [2, 1])
        assert across.allreduce(np.ones(1000)).min() == 2
        return g.topology == load_topology(path), across.topology.link(0, 1).bandwidth

    assert launch(4, topology=path).run(work) == [(True, 25e9)] * 4
