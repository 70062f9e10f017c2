"""The bounds against every cut and against real schedules, and the trees against the bounds."""

import itertools
import math
import random

import numpy as np
import pytest

from plait.cost import explain, price
from plait.cost.bounds import bottleneck, lower_bound
from plait.schedule import Custom
from plait.schedule.collectives import COLLECTIVES
from plait.synth import exact, synthesize
from plait.synth.arborescence import cheapest_arborescence
from plait.synth.shifts import shifts_of
from plait.synth.trees import depths_in
from plait.topology import Link, Topology

LONG = 1 << 34
ROOT = 1
# The share of the vector that must leave these of `size` ranks.
LEAVING = {
    "allgather": lambda ranks, size: len(ranks) / size,
    "reduce_scatter": lambda ranks, size: 1 - len(ranks) / size,
    "broadcast": lambda ranks, size: ROOT in ranks,
    "reduce": lambda ranks, size: ROOT not in ranks,
    "gather": lambda ranks, size: len(ranks) / size * (ROOT not in ranks),
    "scatter": lambda ranks, size: (1 - len(ranks) / size) * (ROOT in ranks),
}


def table(cables, *, both_ways=True):
    links = {}
    for a, b, speed in cables:
        links |= dict.fromkeys([(a, b), (b, a)][: 1 + both_ways], Link(1e-6, speed * 1e9))
    return Topology.of_links(links)


def random_table(seed):
    """A ring and further links, of any speed. Without switches, they go one way."""
    rng = random.Random(seed)
    nodes = [*range(rng.randint(3, 6)), *"ab"[: rng.randint(0, 2)]]
    rng.shuffle(nodes)
    pairs = [*itertools.pairwise(nodes + nodes[:1]), *(rng.sample(nodes, 2) for _ in range(9))]
    return table([(a, b, rng.choice([3, 10, 12.5, 25])) for a, b in pairs], both_ways="a" in nodes)


def boxes(count, *, seed=None, slow=None):
    ranks = list(range(4 * count))
    if seed:
        random.Random(seed).shuffle(ranks)
    inside = [(rank, f"box{n // 4}", 300) for n, rank in enumerate(ranks)]
    rails = [(rank, f"rail{n % 2}", 5 if n == slow else 25) for n, rank in enumerate(ranks)]
    return table(inside + rails)


@pytest.mark.parametrize("seed", range(25))
def test_the_bottleneck_is_the_slowest_of_all_cuts(seed):
    topology = random_table(seed)
    network, size = topology.network(), topology.size
    edges = list(zip(network.tails, network.heads, network.bandwidths, strict=True))

    def seconds(collective, side):
        leaving = sum(speed for tail, head, speed in edges if tail in side and head not in side)
        return LEAVING[collective]({node for node in side if node < size}, size) / leaving

    nodes = range(network.nodes)
    sides = [set(side) for n in nodes for side in itertools.combinations(nodes, n)]
    sides = [side for side in sides if 0 < sum(node < size for node in side) < size]
    for collective in LEAVING:
        cut = bottleneck(collective, topology, ROOT)
        slowest = max(seconds(collective, side) for side in sides)
        assert cut.seconds_a_byte / slowest == pytest.approx(1)
        assert seconds(collective, cut.sending) / slowest == pytest.approx(1)
        assert cut.bandwidth == pytest.approx(network.bandwidths[list(cut.edges)].sum())


@pytest.fixture(autouse=True)
def no_exact_search(monkeypatch):
    monkeypatch.setattr(exact, "MAX_VARIABLES", 0)


@pytest.mark.parametrize("seed", range(4))
def test_trees_reach_the_bound_and_nothing_beats_it(seed):
    topology = random_table(seed)
    for collective in (*LEAVING, "allreduce", "alltoall"):
        is_exact = collective in LEAVING
        chunks = None if is_exact else 2 * topology.size
        result = synthesize(collective, topology, nbytes=LONG, root=ROOT, chunks=chunks)
        told = explain(collective, LONG, topology, root=ROOT)
        assert told.bound == result.bound
        assert result.bound.seconds <= min(each.price.seconds for each in told.candidates)
        assert result.bound.seconds <= result.seconds
        assert result.rounds_per_chunk >= result.bounds.rounds_per_chunk
        assert result.seconds * 0.97 < result.bound.seconds or not is_exact, collective


@pytest.mark.parametrize("name", ["cluster:6x3", "switch:20", "full:17"])
def test_the_formula_for_regular_topologies_gives_their_cuts(name):
    topology = Topology.named(name)
    for collective in COLLECTIVES.keys() - {"barrier"}:
        seconds = bottleneck(collective, topology, 4).seconds_a_byte * LONG
        bound = lower_bound(collective, topology, LONG, 4)
        assert bound.seconds == pytest.approx(seconds, rel=1e-4) or "core" in bound.cause


@pytest.mark.parametrize("seed", range(30))
def test_the_arborescence_is_the_cheapest(seed):
    costs = np.random.default_rng(seed).integers(1, 9, (5, 5)).astype(float)
    costs[:, 0] += 5  # so that cycles form
    np.fill_diagonal(costs, math.inf)

    def cost(parents):
        tree = dict(enumerate(parents, 1))
        spans = len(depths_in(tree, frozenset([0]))) == 5
        return sum(costs[edge] for edge in tree.items()) if spans else math.inf

    least = min(map(cost, itertools.product(range(5), repeat=4)))
    assert cost(cheapest_arborescence(costs, 0)[1:]) == least


@pytest.mark.parametrize(
    ("topology", "shifts"), [(boxes(5), 20), (boxes(5, seed=1), 20), (boxes(5, slow=3), 1)]
)
def test_boxes_with_and_without_symmetry(topology, shifts):
    assert len(shifts_of(topology.network()).members) == shifts
    result = synthesize("reduce_scatter", topology, nbytes=LONG)
    assert result.seconds * 0.97 < result.bound.seconds and not result.built_in_is_as_good
    assert result.schedule.proof.in_place and result.schedule.proof.uneven


def test_trees_and_chunks_are_no_more_than_the_size_pays_for():
    ring = table([(rank, (rank + 1) % 8, 0.1) for rank in range(8)])
    small, middling, large = (synthesize("broadcast", ring, nbytes=1 << n) for n in (8, 20, 26))
    assert (large.chunks, large.gap) == (2, 0) and small.chunks <= 2
    assert middling.seconds < 0.9 * price(large.schedule, ring, 1 << 20).seconds


def test_it_says_when_a_built_in_is_as_good():
    result = synthesize("allgather", "cluster:4x1", nbytes=1 << 30)
    assert result.built_in_is_as_good and result.seconds <= 1.02 * result.built_in.seconds


def test_the_quickest_that_fits_is_taken():
    def fits(schedule):
        return schedule.programs[0].chunks < 6

    assert synthesize("allgather", "dgx1").chunks == 6
    assert synthesize("allgather", "dgx1", fits=fits).chunks < 6


def test_trees_may_be_deeper_than_there_are_channels():
    result = synthesize("reduce", "line:260", nbytes=LONG, chunks=2)
    assert result.steps == 259 and result.seconds * 0.9 < result.bound.seconds


@pytest.mark.parametrize("reduces", [False, True])
def test_a_collective_of_the_users_own_is_packed(reduces):
    custom = Custom(6, [([0, 4], [3, 5]), ([1], [1, 4]), ([2], [2])], reduces=reduces)
    result = synthesize(custom, "ring:6", nbytes=LONG)
    assert result.schedule.proof.identical_bits and result.built_in is None
    assert result.rounds_per_chunk >= result.bounds.rounds_per_chunk > 0
