"""Adasum's schedules, and what the verifier rejects in them."""

import random

import pytest
from support.errors import raises

import plait
from plait.algorithms import adasum
from plait.cost import price
from plait.formats import save_schedule
from plait.schedule import Schedule
from plait.schedule.steps import Action
from plait.topology import Topology


def check(proof):
    assert proof.identical_bits and proof.in_place and proof.agrees
    assert proof.zero_copy == adasum.ZERO_COPY
    assert proof.zero_copy_in_place == adasum.ZERO_COPY_IN_PLACE


@pytest.mark.parametrize("size", [*range(1, 18), 32])
def test_proved(size):
    check(adasum.schedule(size).proof)


@pytest.mark.parametrize("op", ["ring_adasum", "sum_adasum", "avg_adasum"])
def test_proved_on_any_hosts(op):
    rng = random.Random(0)
    for size in range(1, 12):
        hosts = Topology([rng.randrange(4) for _ in range(size)]).hosts
        check(adasum.schedule(size, op, hosts=hosts).proof)


def changed(schedule, change):
    def program(old):
        phases = [
            (tuple(change(old.rank, number, lane)),) for number, [lane] in enumerate(old.phases)
        ]
        return old._replace(phases=tuple(phases))

    return Schedule("changed", schedule.definition, map(program, schedule.programs))


def pairs_only(rank, phase, steps):
    """The dot products of the second level are added in the pair alone."""
    shares = [step for step in steps if step.action == Action.SHARE]
    return [step for step in steps if phase < 2 or step not in shares[:2]]


def swapped(rank, phase, steps):
    return [s._replace(sources=s.sources[::-1]) if s.action == Action.BLEND else s for s in steps]


def summed(rank, phase, steps):
    return [s._replace(action=Action.REDUCE) if s.action == Action.BLEND else s for s in steps]


def settled_late(rank, phase, steps):
    return sorted(steps, key=lambda step: step.action == Action.SETTLE)


@pytest.mark.parametrize(
    ("change", "words"),
    [(pairs_only, "each chunk"), (swapped, "weights"), (summed, "tree"), (settled_late, "weights")],
)
def test_a_broken_schedule_is_rejected(change, words):
    with raises(plait.ScheduleError, words):
        _ = changed(adasum.schedule(4), change).proof


def test_one_operators_schedule_is_not_anothers(tmp_path):
    hosts = (0, 0, 1, 1)
    by_sum = adasum.schedule(4, "sum_adasum", hosts=hosts)
    with raises(plait.ScheduleError, "tree"):
        _ = Schedule("avg", adasum.definition("avg_adasum", hosts), by_sum.programs).proof
    with raises(plait.ScheduleError, "Adasum's"):
        _ = Schedule("sum", "allreduce", by_sum.programs).proof
    with raises(plait.UsageError, "no format"):
        save_schedule(by_sum, tmp_path / "a.json")


def test_it_is_priced_as_halving_with_more_work():
    switch = Topology.named("switch:8")
    own, plain = (
        price(each, switch, 1 << 24, collective="allreduce")
        for each in (adasum.schedule(8), "halving")
    )
    assert own.wire == pytest.approx(plain.wire, rel=0.02) and own.reduce > plain.reduce
