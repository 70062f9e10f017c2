"""A schedule's identity, and the programs that it hands the engine."""

import pickle
import subprocess
import sys

import pytest

from plait.algorithms import find
from plait.errors import ScheduleError, UsageError
from plait.schedule import Schedule


def one_to_all(p):
    if p.rank == p.root:
        p.copy(p.input, p.output, to=p.others())
    else:
        p.recv(p.root, p.output)


@pytest.mark.parametrize("size", [2, 3, 8, 9])
def test_runnable_adds_the_agreement_that_is_lacking(size):
    schedule = Schedule.build(one_to_all, "broadcast", size, root=1)
    assert not schedule.proof.agrees
    completed = Schedule("completed", "broadcast", map(schedule.runnable, range(size)), root=1)
    assert completed.proof.agrees
    assert completed.runnable(0) == completed.programs[0]


def test_a_wrong_schedule_is_not_runnable():
    with pytest.raises(ScheduleError, match="lacks the contribution"):
        Schedule.build(one_to_all, "allreduce", 2).runnable(0)


def test_runnable_refuses_a_rank_outside_the_group():
    with pytest.raises(UsageError, match="no rank -1"):
        Schedule.build(one_to_all, "broadcast", 2).runnable(-1)


def test_pickles_without_its_function():
    schedule = Schedule.build(lambda p: one_to_all(p), "broadcast", 3, root=2, name="mine")
    copy = pickle.loads(pickle.dumps(schedule))
    assert (copy.name, copy.root, copy.programs) == ("mine", 2, schedule.programs)
    assert copy.proof == schedule.proof


def test_digest_follows_content_and_not_name():
    first = Schedule.build(one_to_all, "broadcast", 3)
    assert first.name == "one_to_all"
    assert Schedule("renamed", "broadcast", first.programs).digest == first.digest < 2**64
    others = [
        Schedule("one_to_all", "reduce", first.programs),
        Schedule("one_to_all", "broadcast", first.programs, root=1),
        Schedule.build(lambda p: (p.cut(2), one_to_all(p)), "broadcast", 3),
    ]
    assert first.digest not in [other.digest for other in others]


def test_digest_is_the_same_in_another_process():
    code = "from plait.algorithms import find; print(find('allreduce', 'ring').schedule(5).digest)"
    printed = subprocess.check_output([sys.executable, "-c", code])
    assert int(printed) == find("allreduce", "ring").schedule(5).digest
