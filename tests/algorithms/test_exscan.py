"""The exclusive scan's algorithms are proved, as the other collectives' are."""

import pytest
from support.errors import raises

import plait
from plait.algorithms import direct, exscan


@pytest.mark.parametrize("name", exscan.WRITERS)
def test_each_algorithm_is_proved_at_many_sizes(name):
    for size in *range(1, 11), 17, 18, 33:
        assert exscan.schedule(name, size).proof.rounds_once or name != "direct"


def test_an_inclusive_scan_is_not_taken_for_one():
    def scan(p):
        direct.scan(p) if p.rank else p.send(p.input, p.others())

    with raises(plait.ScheduleError, "rank 1"):
        _ = plait.Schedule.build(scan, exscan.Exscan(), 3).proof
