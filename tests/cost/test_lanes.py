"""The price of lanes that run ahead."""

import numpy as np
import pytest
from support.forests import KINDS, forest

from plait.algorithms import find
from plait.cost import price, tally
from plait.cost.model import Profile
from plait.cost.tuning import MiB
from plait.schedule import Schedule
from plait.topology import Link, Topology

RATE = 1e8


def line(size, latency=0.0):
    hops = [pair for a in range(size - 1) for pair in ((a, a + 1), (a + 1, a))]
    return Topology.of_links(dict.fromkeys(hops, Link(bandwidth=RATE, latency=latency)))


def there_and_back(size, lane_back):
    def write(p):
        before = [p.rank - 1] if p.rank else []
        back = [p.peer(rank, 1) for rank in before]
        if p.rank == size - 1:
            p.reduce(*before, p.input, into=p.output, to=back)
        else:
            p.reduce(*before, p.input, to=p.rank + 1)
            p.lane(lane_back(p.rank))
            p.recv(p.peer(p.rank + 1, 1), p.output, to=back)

    return Schedule.build(write, "allreduce", size)


def test_a_deep_chain_takes_its_busiest_wire_and_its_fill():
    seconds = price(there_and_back(9, lambda rank: 1), line(9), 64 * MiB).seconds
    assert seconds * RATE == pytest.approx(64 * MiB + 15 * MiB / 8, rel=2e-3)


def test_a_lane_that_waits_for_itself_pays_for_its_round_trip_in_each_slice():
    for rank_with_one_lane, hops in (0, 16), (6, 4):
        schedule = there_and_back(9, lambda rank, one=rank_with_one_lane: int(rank != one))
        assert price(schedule, line(9), 64 * MiB).seconds * RATE == pytest.approx(
            hops * 64 * MiB, rel=0.01
        )


def test_the_window_limits_a_link_of_long_latency():
    seconds = price(there_and_back(3, lambda rank: 1), line(3, latency=1), 1024 * MiB).seconds
    slices, window, round_trip = 8192, 8, 4
    assert seconds == pytest.approx(slices / window * round_trip, rel=0.01)


def test_the_latency_of_the_agreement_is_paid_once():
    def both_ways(p):
        p.cut(2)
        for lane in range(2):
            p.lane(lane)
            source = p.peer(p.rank - 1, lane) if p.rank else p.input[lane]
            p.reduce(source, into=p.output[lane], to=[p.peer(p.rank + 1, lane)][: 7 - p.rank])

    near = line(8).links
    far = dict.fromkeys([(7, 0)], Link(bandwidth=RATE, latency=1))
    schedule = Schedule.build(both_ways, "broadcast", 8)
    seconds = price(schedule, Topology.of_links(near | far), 1024 * MiB).seconds
    assert 1 <= seconds - 1024 * MiB / RATE < 4


def test_the_double_tree_takes_twice_the_vector_at_any_depth():
    cluster = Topology.named("cluster:256x1@1")
    seconds = price("double_tree", cluster, 1024 * MiB, collective="allreduce").seconds
    assert seconds * cluster.card * (1 - cluster.card_contention) == pytest.approx(2048 * MiB, 0.02)


@pytest.mark.parametrize("name", ["ring:6", "host:6", "cluster:2x3"])
def test_loads_found_on_arrays_are_those_found_step_by_step(name, monkeypatch):
    topology = Topology.named(name).replace(card_contention=0)
    assert tally.suits(topology)
    schedules = [forest(each, 6, through_scratch=each == "reduce") for each in KINDS]
    schedules.append(find("allreduce", "double_tree").schedule(6))
    schedules.append(there_and_back(6, lambda rank: 1))
    blocks = np.array([8.0, 1 << 16, 1 << 26])
    on_arrays = [Profile(each, topology).parts(blocks, strided=True) for each in schedules]
    monkeypatch.setattr(tally, "suits", lambda topology: False)
    for schedule, parts in zip(schedules, on_arrays, strict=True):
        assert parts == pytest.approx(Profile(schedule, topology).parts(blocks, strided=True))
