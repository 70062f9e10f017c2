"""What a job runs, given a topology and schedules."""

import numpy as np
import pytest
from support.cases import Case, check
from support.errors import raises

import plait
from plait.cost import explain
from plait.formats import save_schedule, save_topology
from plait.schedule import Schedule
from plait.topology import Link, Topology

FAST, SLOW = Link(1e-6, 1e9), Link(1e-6, 1e6)


def lopsided(tmp_path, pairs, size=4):
    links = {pair: FAST for a, b in pairs for pair in ((a, b), (b, a))}
    save_topology(Topology(range(size), remote=SLOW, links=links), path := tmp_path / "wires.json")
    return path


def test_a_job_runs_what_explain_says(launch, transport):
    def work(g):
        for count in (1, 1000, 30_000, 3_000_000):
            g.allreduce(x := np.ones(count, "f4"))
            assert g.stats()["algorithm"] == explain("allreduce", x.nbytes, g.topology).chosen

    launch(3, transport).run(work)


def test_laid_rings_are_chosen_and_right(launch, transport, tmp_path):
    def work(g):
        for name in ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce"):
            laid = "laid_chain" if name in ("broadcast", "reduce") else "laid_ring"
            check(g, [Case(name, (1001,), root=3, algorithm=laid)])
        check(g, [Case("allgather", (7,), algorithm="laid_ring", uneven=True)])
        assert g.allreduce(np.ones(100_000)).min() == 4
        pair = g.subgroup([g.rank % 2, g.rank % 2 + 2])
        return g.stats()["algorithm"], pair.topology.link(0, 1)

    path = lopsided(tmp_path, [(0, 2), (2, 1), (1, 3), (3, 0)])
    assert launch(4, transport, topology=path).run(work) == [("laid_ring", FAST)] * 4


def through_the_middle(p):
    """It writes the output before it has read all of the input, so it cannot run in place."""
    if p.rank == 1:
        p.recv(0, p.output)
        p.reduce(p.output, p.input, 2, into=p.output, to=[0, 2])
    else:
        p.send(p.input, 1)
        p.recv(1, p.output)


def test_a_users_schedule_is_chosen_where_it_is_cheapest(launch, tmp_path):
    def work(g):
        for _ in range(3):
            assert set(g.allreduce(np.full(100_000, 10.0**g.rank))) == {111}
        chosen = g.stats()["algorithm"]
        g.allreduce(np.ones(1), algorithm="middle")
        return chosen, g.stats()["algorithm"]

    (folder := tmp_path / "schedules").mkdir()
    schedule = Schedule.build(through_the_middle, "allreduce", 3)
    assert not schedule.proof.in_place
    save_schedule(schedule, folder / "middle.json")
    job = launch(3, topology=lopsided(tmp_path, [(0, 1), (1, 2)], 3), schedules=folder)
    assert job.run(work) == [("middle", "middle")] * 3


def test_ranks_must_agree_on_the_topology(launch):
    def work(_, name):
        with raises(plait.MismatchError, "topology", "rank 0", "rank 1"):
            plait.init(topology=name)

    job = launch(2, join=False)
    for rank, name in enumerate(["full:2", "host:2"]):
        job.start(work, name, ranks=[rank])
    job.results()


def test_a_topology_of_another_size_is_refused():
    with pytest.raises(plait.UsageError, match="8 ranks, and the job 1"):
        plait.init(topology="dgx1")
