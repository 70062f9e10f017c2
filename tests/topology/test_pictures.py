"""What `plait show --plot` draws."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import plait
from plait import algorithms
from plait.cli.show import show
from plait.topology import Topology
from plait.views import pictures
from plait.views.journey import Origin, hops_of, origin_of
from plait.views.layout import layout_of


def test_a_chunk_is_followed_through_sums_and_blocks():
    ring = algorithms.find("allreduce", "ring").schedule(4)
    hops = [hop[1:] for hop in hops_of(ring, origin_of(ring, None))]
    assert hops == [(n, n % 4, (n + 1) % 4, n < 3) for n in range(6)]
    for name in algorithms.names("allgather"):
        hops = hops_of(algorithms.find("allgather", name).schedule(8), Origin(5, 0))
        assert sorted(hop.target for hop in hops) == [0, 1, 2, 3, 4, 6, 7], name
    for name in algorithms.names("alltoall"):
        schedule = algorithms.find("alltoall", name).schedule(8)
        hops = list(hops_of(schedule, origin_of(schedule, "2:1")))
        assert [2, *(hop.target for hop in hops)] == [*(hop.source for hop in hops), 1], name
    for text in "4", "0:4", "first", "1:2:3":
        with pytest.raises(plait.UsageError, match="chunk"):
            origin_of(ring, text)


@pytest.mark.parametrize(
    "name", ["rails:2x4", "fattree:4", "dragonfly:3x2x2", "torus:3x3x3", "dgx1", "cluster:2x2"]
)
def test_no_two_nodes_stand_on_one_spot(name):
    places = layout_of(Topology.named(name).network()).places
    apart = np.linalg.norm(places[:, None] - places, axis=2) + np.eye(len(places))
    assert apart.min() > 0.02


def test_the_picture_has_the_loads_and_the_cut(tmp_path, monkeypatch):
    figures: list[Figure] = []
    monkeypatch.setattr(pictures, "save", lambda figure, _: figures.append(figure))
    narrow = "fattree:2x2x1:link=10GB/s:uplink=1GB/s"
    show("ring", op="allgather", topology=narrow, size="4000", picture=tmp_path / "a.png")
    [network] = (panel for panel in figures[0].axes if not panel.axison)
    idle, loaded, cut, *_ = network.collections
    # Each link of the ring carries three blocks of 1,000 bytes.
    assert sorted(loaded.get_array()) == pytest.approx([3e-7] * 8 + [3e-6] * 4)
    assert (len(idle.get_segments()), len(cut.get_segments())) == (0, 1)
    assert network.get_legend().get_texts()[0].get_text().endswith("1 GB/s")
