"""The verifier on synchronous steps."""

import pytest
from support.errors import raises

import plait
from plait.schedule import Custom, Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology.widths import Switch, Widths

LINE = {(0, 1): 1, (1, 0): 1, (1, 2): 1, (2, 1): 1}
ALLGATHER = [[(0, 0, 1), (2, 2, 1), (1, 1, 0), (1, 1, 2)], [(0, 1, 2), (2, 1, 0)]]


def timetable(collective, steps, switches=()):
    beats = tuple(Beat(1, tuple(Send(*send) for send in sends)) for sends in steps)
    return Timetable(
        COLLECTIVES.get(collective, collective), 0, 1, beats, Widths(3, LINE, switches)
    )


def prove(*arguments):
    return Schedule.of(timetable(*arguments), "mine").proof


@pytest.mark.parametrize(
    ("collective", "steps", "words"),
    [
        ("allgather", [ALLGATHER[0] + ALLGATHER[1]], ["step 0", "rank 1 does not hold it"]),
        ("allgather", ALLGATHER[:1], ["no step writes"]),
        ("allgather", [ALLGATHER[0], [(0, 0, 2), (2, 1, 0)]], ["no such link"]),
        (
            "allgather",
            [ALLGATHER[0][:2], [*ALLGATHER[0][2:], *ALLGATHER[1]]],
            ["2 chunks", "1 round"],
        ),
        ("allgather", [[(3, 0, 1)]], ["3 addresses"]),
        ("allreduce", [[(0, 1, 0), (0, 1, 2)], [(0, 2, 1)], [(0, 1, 0)]], ["counts rank 1 twice"]),
        ("reduce", [[(0, 1, 0)]], ["lacks the contribution of rank 2"]),
    ],
)
def test_faults_are_named(collective, steps, words):
    with raises(plait.ScheduleError, *words):
        prove(collective, steps)


def test_a_switch_limits_its_links_together():
    assert prove("allgather", ALLGATHER).in_place
    with raises(plait.ScheduleError, "the port"):
        prove("allgather", ALLGATHER, [Switch("the port", frozenset([0, 2]), frozenset([1]), 1)])


def test_useless_sends_are_pruned():
    wasteful = timetable(
        "gather", [[(1, 1, 0), (2, 2, 1), (0, 0, 1)], [(2, 1, 0), (1, 1, 2)], [(1, 1, 0)]]
    )
    assert [step.sends for step in wasteful.pruned().steps] == [
        ((1, 1, 0), (2, 2, 1)),
        ((2, 1, 0),),
        (),
    ]


def test_a_custom_collective_is_held_to_its_definition():
    pair_sum = Custom(3, [([0, 1], [2])], reduces=True)
    assert prove(pair_sum, [[(0, 0, 1)], [(0, 1, 2)]])
    with raises(plait.ScheduleError, "lacks the contribution of rank 0"):
        prove(pair_sum, [[(0, 1, 2)]])
    with raises(plait.UsageError, "piece 0", "3"):
        Custom(3, [([0], [3])])
