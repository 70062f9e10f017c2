"""A schedule's ranks are laid on the real topology."""

import re

import pytest
from support.errors import raises

import plait
from plait.cost import explain, price
from plait.cost.fit import check_fit
from plait.cost.mapping import mapped
from plait.formats import save_schedule
from plait.synth import synthesize
from plait.topology import Topology

BUILT_IN = Topology.named("dgx1")
REAL = BUILT_IN.restricted([0, 2, 3, 1, 4, 6, 7, 5])


@pytest.fixture(scope="module")
def alltoall():
    return synthesize("alltoall", BUILT_IN, chunks=24, steps=2, rounds=8).schedule


def test_mapping_wins_back_the_rounds(alltoall):
    at_home, moved = (price(alltoall, each, 1 << 26).seconds for each in (BUILT_IN, REAL))
    assert moved == pytest.approx(at_home)
    assert price(alltoall.unmapped(), REAL, 1 << 26).seconds > 1.5 * at_home
    assert mapped(alltoall, BUILT_IN) is mapped(alltoall, Topology.named("host:8")) is alltoall
    fit = check_fit(alltoall, REAL)
    assert fit.places == mapped(alltoall, REAL).places and fit.rounds_as_numbered > 12


def test_the_root_stays_where_it_is():
    schedule = synthesize("scatter", BUILT_IN, chunks=6, steps=3, rounds=7, root=0).schedule
    moved = mapped(schedule, REAL)
    assert (moved.places[0], moved.root, bool(moved.proof)) == (0, 0, True)


def test_a_topology_that_it_cannot_fit(alltoall):
    with raises(plait.ScheduleError, "no such link"):
        check_fit(alltoall, Topology.named("ring:8"))
    with raises(plait.ScheduleError, "no such link"):
        check_fit(alltoall.unmapped(), Topology.named("ring:8"))
    with raises(plait.ScheduleError, "carries"):
        check_fit(alltoall, Topology.named("switch:8"))


def test_a_files_range_is_shown_and_does_not_steer(alltoall, tmp_path):
    save_schedule(alltoall, path := tmp_path / "mine.xml", to="msccl-xml")
    path.write_text(re.sub(r'maxBytes="\d+"', 'maxBytes="1024"', path.read_text()))
    explanation = explain("alltoall", 1 << 26, REAL, schedules=[plait.load_schedule(path)])
    notes = " ".join(explanation.candidates[0].notes)
    assert explanation.chosen == "mine"
    assert "are mapped" in notes and "from 0 B to 1 KiB" in notes and "cliff at 1 KiB" in notes
