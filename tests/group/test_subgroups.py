"""Split, subgroup, threads, and closing."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal
from support.arrays import total, values
from support.cases import COLLECTIVES, Call, Case, assert_usable, check
from support.errors import raises

import plait


def assert_members(sub, parent, ranks):
    assert list(sub.parent_ranks) == ranks
    assert (sub.rank, sub.size) == (ranks.index(parent.rank), len(ranks))
    assert sub.allgather(np.array([parent.rank])).tolist() == ranks
    assert_usable(sub)


def test_split_groups_by_color_and_orders_by_key_then_rank(every_job):
    def work(g):
        alike = list(range(g.rank % 2, g.size, 2))
        assert_members(g.split(g.rank % 2), g, alike)
        assert_members(g.split(1000 * (g.rank % 2), key=-g.rank), g, alike[::-1])
        sub = g.split(None if g.rank == 0 else 0)
        if g.rank == 0:
            assert sub is None
        else:
            assert_members(sub, g, list(range(1, g.size)))
        assert_usable(g)

    every_job.run(work)


def test_only_the_members_call_subgroup(launch, transport):
    def work(g):
        assert_members(g.subgroup([3, 0]), g, [3, 0])

    job = launch(4, transport)
    job.run(work, ranks=[0, 3])
    job.run(assert_usable)


def test_subgroups_nest(launch, transport):
    def work(g):
        outer = g.split(0, key=-g.rank)
        if outer.rank in (0, 2):
            inner = outer.subgroup([0, 2])
            assert_members(inner, outer, [0, 2])
            assert inner.allgather(np.array([g.rank])).tolist() == [3, 1]

    launch(4, transport).run(work)


def test_overlapping_subgroups_with_a_late_member(launch, transport):
    def work(g):
        time.sleep(0.1 * (g.rank == 2))
        teams = [ranks for ranks in ([0, 1, 2], [1, 2, 3]) if g.rank in ranks]
        subs = [g.subgroup(ranks) for ranks in teams]
        for seed in range(100):
            for ranks, sub in zip(teams, subs, strict=True):
                expected = [values(rank, 3, seed=seed + ranks[0]) for rank in ranks]
                assert_array_equal(sub.allgather(expected[sub.rank], stack=True), expected)

    launch(4, transport).run(work)


def test_groups_of_the_same_ranks_keep_their_calls_apart(job):
    def work(g):
        groups = list(enumerate([g, g.subgroup(range(g.size)), g.subgroup(range(g.size))]))
        groups = groups[::-1] if g.rank % 2 else groups
        for shape in [(3,), (400_001,)]:
            cases = [(sub, Case("allreduce", shape, async_op=True, seed=i)) for i, sub in groups]
            for call in [Call(sub, case).issue() for sub, case in cases]:
                call.verify()
        for seed, sub in groups:
            sub.send(values(0, 3, seed=seed), (g.rank + 1) % g.size)
        for seed, sub in sorted(groups, reverse=True):
            sub.recv(x := np.empty(3, "float32"), None)
            assert_array_equal(x, values(0, 3, seed=seed))

    job.run(work)


def test_messages_use_the_subgroups_numbering(launch, transport):
    def work(g):
        sub = g.subgroup([2, 0])
        sub.send(np.array([g.rank]), 1 - sub.rank)
        assert sub.recv(x := np.array([-1]), None) == 1 - sub.rank
        assert x[0] == 2 - g.rank

    launch(3, transport).run(work, ranks=[0, 2])


def test_threads_run_side_by_side_on_their_own_subgroups(job):
    def work(g):
        def run(index, sub):
            shapes = [(index + 1,), (20_001 + index,)] * 3
            check(sub, [Case(n, s, async_op=index == 0) for s in shapes for n in COLLECTIVES])

        subs = [g.split(0), g.split(0, key=-g.rank), g.split(g.rank % 2), g]
        with ThreadPoolExecutor(len(subs)) as pool:
            list(pool.map(run, range(len(subs)), subs))

    job.run(work)


def test_a_blocked_thread_holds_up_no_other(launch, transport):
    def work(g):
        subs = [g.split(0), g.split(0)]
        with ThreadPoolExecutor(1) as pool:
            blocked = pool.submit(subs[g.rank].allreduce, values(g.rank, 5).copy())
            assert_usable(g)
            assert not blocked.done()
            g.barrier()
            subs[1 - g.rank].allreduce(values(g.rank, 5).copy())
            assert_array_equal(blocked.result(), total(range(2), 5))

    launch(2, transport).run(work)


def test_a_closed_group_refuses_calls_and_the_others_go_on(job):
    def work(g):
        kept = g.split(0)
        with g.split(0) as closed:
            assert_usable(closed)
        closed.close()
        assert_usable(g)
        g.close()
        x = np.ones(3)
        for group in (closed, g):
            for call, arguments in [
                (group.barrier, []),
                (group.allreduce, [x]),
                (group.send, [x, 0]),
                (group.recv, [x, 0]),
                (group.split, [0]),
                (group.shrink, []),
            ]:
                with raises(plait.UsageError, "closed"):
                    call(*arguments)
        assert_usable(kept)

    job.run(work)
