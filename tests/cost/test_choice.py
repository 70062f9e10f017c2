"""The choice, the laid rings, and the explanation."""

import numpy as np
import pytest

import plait
from plait import algorithms
from plait.cost import explain
from plait.cost.candidate import BuiltIn
from plait.cost.candidates import candidates, objection
from plait.cost.choice import choose
from plait.cost.model import Profile
from plait.cost.rings import fast_order
from plait.cost.tuning import Platform
from plait.schedule import Schedule
from plait.topology import Topology

MIB = 1 << 20
DGX1 = Topology.named("dgx1")


@pytest.mark.parametrize("name", ["host:2", "host:8", "switch:5", "dgx1", "cluster:128x8"])
@pytest.mark.parametrize("collective", ["allreduce", "allgather", "broadcast", "alltoall"])
def test_the_choice_is_the_cheapest_at_every_size(name, collective):
    topology = Topology.named(name)
    blocks = np.unique(np.geomspace(1, 1 << 34, 150).astype(int))
    times = {
        each.name: Profile(each, topology).parts(blocks.astype(float)).sum(0)
        for each in candidates(collective, topology)
        if not objection(each, must_round_once=False)
    }
    for at, block in enumerate(blocks):
        chosen, least, most = choose(collective, topology, block, platform=Platform.of(topology))
        assert least <= block <= most
        assert times[chosen.name][at] <= 1.02 * min(each[at] for each in times.values())


def test_a_large_group_is_chosen_for_from_a_few_programs(monkeypatch):
    built, program = [], algorithms.Algorithm.program

    def counted(*args, **options):
        built.append(args)
        return program(*args, **options)

    monkeypatch.setattr(algorithms.Algorithm, "program", counted)
    topology = Topology.cluster(512, 8)
    assert (
        choose("allreduce", topology, 8, platform=Platform.of(topology)).candidate.name
        == "doubling"
    )
    assert 0 < len(built) < 60


def test_half_precision_on_one_host_rounds_once():
    host = Topology.named("host:16")
    assert explain("allreduce", 64, host).chosen == "doubling"
    explanation = explain("allreduce", 64, host, half=True)
    assert explanation.chosen in ("direct", "direct2")
    assert "half precision" in {e.name: e.why for e in explanation.candidates}["doubling"]


def test_a_ring_is_laid_along_the_double_links():
    order = fast_order(DGX1)
    widest = max(link.bandwidth for link in DGX1.links.values())
    assert sorted(order) == list(range(8))
    assert all(DGX1.link(order[at - 1], order[at]).bandwidth == widest for at in range(8))


def test_a_ring_keeps_to_a_host_while_it_can():
    assert fast_order(Topology([0, 1, 0, 1, 0, 1])) == (0, 2, 4, 1, 3, 5)
    assert fast_order(Topology([0, 0, 1, 1])) is None
    assert fast_order(Topology.named("star:5")) is None


@pytest.mark.parametrize(
    "collective", ["allreduce", "allgather", "reduce_scatter", "broadcast", "reduce"]
)
def test_laid_rings_are_proved(collective):
    laid = candidates(collective, DGX1, 3 * (collective in ("broadcast", "reduce")))[-1]
    proof = laid.schedule().proof
    assert laid.name.startswith("laid_") and proof.identical_bits and proof.in_place
    assert proof.agrees and proof.uneven == laid.algorithm.uneven


def renamed(schedule, name):
    return Schedule(name, schedule.collective, schedule.programs, schedule.root)


def test_a_schedule_on_misnumbered_links_is_told_so():
    order = [0, 2, 1, 3, 7, 5, 6, 4]
    planned = BuiltIn(algorithms.find("allgather", "ring"), 8, 0, tuple(order)).schedule()
    explanation = explain("allgather", 8 * MIB, DGX1, schedules=[renamed(planned, "mine")])
    [why] = [entry.why for entry in explanation.candidates if entry.name == "mine"]
    assert why.startswith("link ") and "carries 7 chunks (7 MiB)" in why
    assert "50% of the fastest link's speed" in why


def test_each_part_has_its_reason():
    def reasons(collective, nbytes, name):
        return {e.name: e.why for e in explain(collective, nbytes, Topology.named(name)).candidates}

    assert reasons("allreduce", 8, "switch:8")["ring"].startswith("it takes 14 rounds, where")
    assert "copies 3" in reasons("alltoall", MIB, "host:8")["bruck"]
    assert "1023 peers" in reasons("allreduce", MIB, "switch:1024")["direct2"]


def test_a_schedule_with_unequal_bits_is_never_chosen():
    def own_first(p):
        p.send(p.input, p.others())
        p.reduce(p.input, *p.others(), into=p.output)

    mine = Schedule.build(own_first, "allreduce", 3)
    explanation = explain("allreduce", 8, Topology.named("host:3"), schedules=[mine])
    assert "different bits" in {e.name: e.why for e in explanation.candidates}["own_first"]


def test_a_schedule_for_another_call_is_refused():
    ring = algorithms.find("allreduce", "ring")
    with pytest.raises(plait.UsageError, match="cannot run allreduce on 8 ranks"):
        explain("allreduce", 8, DGX1, schedules=[ring.schedule(4)])
    with pytest.raises(plait.UsageError, match="two candidates are named 'ring'"):
        explain("allreduce", 8, DGX1, schedules=[ring.schedule(8)])
