"""A user's own schedule as `algorithm=`."""

import numpy as np
from support.cases import Case, assert_usable, check
from support.errors import raises

import plait
from plait.schedule import Schedule


def through_the_last_rank(p):
    hub = p.size - 1
    if p.rank == hub:
        p.reduce(*range(hub), p.input, into=p.output, to=range(hub))
    else:
        p.send(p.input, hub)
        p.recv(hub, p.output)


def through_the_first_rank(p):
    if p.rank == 0:
        p.reduce(p.input, *p.others(), into=p.output, to=p.others())
    else:
        p.send(p.input, 0)
        p.recv(0, p.output)


def from_the_root(p):
    if p.rank == p.root:
        p.copy(p.input, p.output, to=p.others())
    else:
        p.recv(p.root, p.output)


def test_a_users_schedule_runs(job):
    def work(g):
        allreduce = Schedule.build(through_the_last_rank, "allreduce", g.size)
        broadcast = Schedule.build(from_the_root, "broadcast", g.size, root=g.size - 1)
        for shape in [(0,), (1,), (67,), (700_001,)]:
            check(g, [Case("broadcast", shape, root=-1, algorithm=broadcast)])
            check(g, [Case("allreduce", shape, op="avg", algorithm=allreduce, async_op=True)])
        assert g.stats()["algorithm"] == "through_the_last_rank"

    job.run(work)


def test_a_schedule_that_is_wrong_or_does_not_fit_the_call_never_runs(launch):
    def work(g):
        x = np.ones(3)
        selfish = Schedule.build(lambda p: p.copy(p.input, p.output), "allreduce", g.size)
        with raises(plait.ScheduleError):
            g.allreduce(x, algorithm=selfish)
        with raises(plait.UsageError):
            g.allreduce(x, algorithm=Schedule.build(through_the_last_rank, "allreduce", 4))
        with raises(plait.UsageError):
            g.allreduce(x, algorithm=Schedule.build(from_the_root, "broadcast", g.size))
        with raises(plait.UsageError):
            g.broadcast(x, root=1, algorithm=Schedule.build(from_the_root, "broadcast", g.size))
        assert_usable(g)

    launch(3).run(work)


def test_different_schedules_under_one_name_are_a_mismatch(launch, transport):
    def work(g):
        function = through_the_first_rank if g.rank == 1 else through_the_last_rank
        schedule = Schedule.build(function, "allreduce", g.size, name="mine")
        with raises(plait.MismatchError):
            g.allreduce(np.ones(3), algorithm=schedule)
        with raises(plait.MismatchError):  # its root hears from nobody, and must still find out
            own = Schedule.build(from_the_root, "broadcast", g.size)
            g.broadcast(np.ones(3 + g.rank // 2), algorithm=own)
        assert_usable(g)

    launch(3, transport).run(work)
