"""Calibration's reasoning, on made-up measurements, and that a real one gives a usable topology."""

import itertools
import math

import pytest

from plait.calibration import calibrate, memory, survey, wires
from plait.calibration.fitting import Timing, fit
from plait.calibration.wiring import evened, wired
from plait.cost import price
from plait.topology import Link, Processor, Topology

NOTHING_SHARED = wires.Limits(math.inf, math.inf)


@pytest.mark.parametrize("size", [2, 3, 8, 15, 16])
def test_each_pair_of_hosts_meets_once(size):
    pairs = [pair for match in wires.matches(size) for pair in match.items()]
    assert sorted(pairs) == list(itertools.permutations(range(size), 2))


def topology_from(speed, limits, hosts=range(4)):
    pairs = itertools.permutations(set(hosts), 2)
    noisy = {(a, b): Link(1e-5, speed(a, b) * (1 + 0.02 * (a - b))) for a, b in pairs}
    return wired(Topology(hosts), *evened(noisy), limits, 5e-6)


def test_unequal_links_are_kept_and_noise_is_not():
    topology = topology_from(lambda a, b: 1e9 if {a, b} == {1, 2} else 1e8, NOTHING_SHARED)
    assert topology.links == dict.fromkeys([(1, 2), (2, 1)], (5e-6, pytest.approx(1e9), 0))
    assert (topology.remote.bandwidth, topology.card) == (pytest.approx(1e8), math.inf)


def test_links_that_each_fill_a_shared_card_are_that_card():
    topology = topology_from(lambda *_: 1e8, wires.Limits(0.93e8, math.inf))
    assert topology.is_regular and topology.remote.bandwidth == math.inf
    assert topology.card == pytest.approx(1e8)


def test_the_ranks_of_two_hosts_share_the_link_between_them():
    topology = topology_from(lambda *_: 1e8, NOTHING_SHARED, hosts=[0, 0, 1, 1, 2, 2])
    found = price("direct", topology, 6 * 10**8, collective="alltoall")
    assert found.wire == pytest.approx(4, rel=0.01)


def test_a_narrow_switch_is_kept():
    topology = topology_from(lambda *_: 1e8, wires.Limits(1e8, 1.1e8))
    assert "switch" in price("direct", topology, 1 << 26, collective="alltoall").bottleneck


def test_fitting_recovers_the_constants_behind_the_times():
    def build(latency, overhead):
        return Topology(range(6), remote=Link(latency), processor=Processor(tcp_overhead=overhead))

    truth = build(70e-6, 1.5e-6)
    timings = [
        Timing("allgather", name, 48, price(name, truth, 48, collective="allgather").seconds)
        for name in ("direct", "ring")
    ]
    assert fit(build, [20e-6, 4e-6], timings) == pytest.approx([70e-6, 1.5e-6], rel=0.1)


def test_the_bus_is_a_limit_only_where_cores_slow_each_other():
    assert memory.bus_limit(10e9, 25e9, cores=4) == 25e9
    assert memory.bus_limit(10e9, 38e9, cores=4) > 1e12


@pytest.mark.resources
@pytest.mark.parametrize(
    ("size", "transport"),
    [(1, "shm"), pytest.param(2, "shm", marks=pytest.mark.exhaustive), (2, "tcp"), (4, "mixed")],
)
def test_all_ranks_get_one_measured_topology(launch, size, transport):
    def work(g):
        ticks, survey._MAX_PASSES = [], 2  # more passes only lower the noise
        topology = calibrate(g, lambda _, done, total: ticks.append((done, total)))
        assert g.rank or ticks == [(done + 1, len(ticks)) for done in range(len(ticks))]
        assert topology.hosts == g.topology.hosts and topology.processor != g.topology.processor
        return topology

    first, *others = launch(size, transport).run(work, patience=90)
    assert all(other == first for other in others)
    if (size, transport) == (2, "shm"):
        assert first.processor.setup > 0
        assert len(first.processor.shared_read_rate) == len(memory.SIZES) - 1
    assert (first.card < math.inf and first.host_count == 2) or transport != "mixed"
