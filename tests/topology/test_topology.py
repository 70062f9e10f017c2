"""Named topologies, routes, and the topologies of subgroups."""

import pytest

import plait
from plait.topology import Link, Topology


@pytest.mark.parametrize(
    ("name", "size", "links", "diameter"),
    [
        ("dgx1", 8, 32, 2),
        ("ring:8", 8, 16, 4),
        ("line:8", 8, 14, 7),
        ("star:8", 8, 14, 2),
        ("torus:4x4", 16, 64, 4),
        ("hypercube:3", 8, 24, 3),
        ("full:8", 8, 0, 1),
        ("switch:8", 8, 0, 1),
        ("dgx2", 16, 0, 1),
    ],
)
def test_named(name, size, links, diameter):
    topology = Topology.named(name)
    routes = [topology.route(a, b) for a in range(size) for b in range(size) if a != b]
    assert (topology.size, len(topology.links)) == (size, links)
    assert max(map(len, routes)) - 1 == diameter


@pytest.mark.parametrize(
    "name", ["", "grid:4", "ring", "ring:0", "ring:-1", "ring:2x2", "dgx1:8", "hypercube:99"]
)
def test_bad_names(name):
    with pytest.raises(plait.UsageError):
        Topology.named(name)


def test_a_subgroup_keeps_its_links_and_routes():
    links = {(0, 1): Link(1, 10), (1, 2): Link(2, 5), (2, 0): Link(4, 20)}
    pair = Topology(range(3), remote=None, links=links).restricted([2, 0])
    assert pair.links == {(0, 1): Link(4, 20), (1, 0): Link(3, 5)}
