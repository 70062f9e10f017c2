"""Schedules from files and from synthesis, on real processes."""

import functools

import numpy as np
import pytest
from support import corpus
from support.cases import COLLECTIVES, Case, check
from support.errors import raises

import plait
from plait.formats import save_schedule, save_topology
from plait.schedule import Custom
from plait.topology import Topology


@functools.cache
def synthesized(*arguments, **options):
    from plait.synth import synthesize  # the ranks import this file, and need no solver

    return synthesize(*arguments, **options).schedule


def run_all(g, paths):
    for schedule in map(plait.load_schedule, paths):
        group = g.split(0 if g.rank < schedule.size else None)
        for count, dtype, out in [
            (0, "f4", False),
            (1, "i8", True),
            (67, "f4", False),
            (9001, "f8", True),
        ]:
            if group:
                case = Case(schedule.collective, (count,), dtype, root=schedule.root, out=out)
                check(group, [case._replace(algorithm=schedule)])


def test_synthesized_schedules_run(launch, transport, tmp_path):
    paths = []
    for collective in sorted(set(COLLECTIVES) - {"scan"}):
        chunks = 8 if collective in ("allreduce", "alltoall") else 3
        schedule = synthesized(collective, "line:4", chunks=chunks, steps=6, root=2)
        for target in ("plait", "rccl-xml"):
            save_schedule(
                schedule, path := tmp_path / f"{collective}-{target}", to=target, same_root=True
            )
            paths.append(path)
    launch(4, transport, slice_bytes=4096).run(run_all, paths)


@pytest.mark.resources
def test_every_valid_file_of_the_corpus_runs(launch):
    corpus.path("INDEX.tsv")
    rows = [each.values[0] for each in corpus.rows(".json", ".xml")]
    paths = [corpus.path(row["file"]) for row in rows if row["expected"].startswith("correct")]
    job = launch(16)
    for path in paths:
        schedule = plait.load_schedule(path)
        job.run(run_one, schedule, ranks=range(schedule.size))


def run_one(g, schedule):
    group = g.subgroup(range(schedule.size))
    case = Case(schedule.collective, root=schedule.root, algorithm=schedule)
    check(
        group,
        [case._replace(shape=(7,), dtype="i2"), case._replace(shape=(4099,), dtype="i8", out=True)],
    )


def test_a_job_chooses_a_synthesized_schedule_and_maps_it(launch, tmp_path):
    def work(g):
        check(g, [Case("alltoall", (70_001,))])
        assert g.stats()["algorithm"] == "mine"
        assert g._calls._named("alltoall", "mine", 0).places

    save_schedule(synthesized("alltoall", "ring:5"), tmp_path / "mine.json")
    real = Topology.named("ring:5").restricted([0, 2, 4, 1, 3])
    links = {pair: link._replace(bandwidth=1e6) for pair, link in real.links.items()}
    save_topology(
        real.replace(links=links, remote=real.local._replace(bandwidth=1e5)), tmp_path / "real"
    )
    launch(5, topology=str(tmp_path / "real"), schedules=str(tmp_path / "mine.json")).run(work)


@pytest.mark.parametrize("reduces", [False, True])
def test_a_custom_collective_runs(launch, reduces):
    def work(g, schedule):
        first, second = np.arange(14.0).reshape(7, 2), np.full((7, 2), 5.0)
        x = [np.concatenate([first, second]), first, None, None][g.rank]
        out = {2: np.empty(14), 3: np.empty((14, 2))}.get(g.rank)
        result = g.custom(schedule, x, out=out)
        expected = [None, second, None, np.concatenate([first * (1 + reduces), second])][g.rank]
        assert result is expected or result.tolist() == expected.tolist()
        with raises(plait.UsageError, "Custom"):
            g.custom("ring", x)

    custom = Custom(4, [([0, 1], [3]), ([0], [1, 3])], reduces=reduces)
    launch(4).run(work, synthesized(custom, "line:4", chunks=3, steps=6))
