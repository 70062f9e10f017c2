"""benchmarks/scaling.py plans for the machine's cores, keeps its deadline, and outlives a peer."""

import importlib.util
import json
import os
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "scaling.py"


@pytest.fixture
def scaling(monkeypatch):
    spec = importlib.util.spec_from_file_location("scaling", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setenv("PLAIT_THREADS", "1")  # so that the script's change is undone
    module.OPS, module.SIZES, module.LARGEST = ["allreduce"], [8], 1 << 20
    return module


def fake_mpi(folder, action):
    (program := folder / "bin" / "mpiexec").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\n{action}\n')
    program.chmod(0o755)
    return str(folder)


@pytest.mark.parametrize(
    ("cores", "threaded"),
    [(2, {(2, 2)}), (16, {(2, 2), (2, 4), (2, 8), (4, 2), (4, 4), (8, 2)})],
)
def test_threads_are_timed_where_they_have_cores(scaling, cores, threaded):
    scaling.CORES = cores
    planned = scaling.schedule(scaling.RANKS, ["mpi", "gloo"], 3)
    assert {(job.ranks, job.threads) for job in planned if job.threads > 1} == threaded
    assert [planned.count(scaling.Job(16, peer)) for peer in ("", "mpi", "gloo")] == [3, 3, 1]


@pytest.mark.processes
def test_a_failing_peer_is_reported_beside_the_results(scaling, tmp_path, monkeypatch):
    fake_mpi(tmp_path / "broken", "echo no licence; exit 3")
    scaling.THREADS, scaling.CORES = (), 2
    peers = scaling.installed_peers(tmp_path)
    assert peers == [str(tmp_path / "broken"), "gloo"]
    scaling.installed_peers = lambda _: [peers[0], "mpi"]
    options = ["--ranks", "2", "--rounds", "1", "--output", str(tmp_path / "out.md")]
    monkeypatch.setattr("sys.argv", ["scaling.py", *options])
    assert scaling.main() == 0
    text = (tmp_path / "out.md").read_text(encoding="utf-8")
    assert "Failed: 2 ranks, broken" in text and "no licence" in text
    assert "| 2 | 1 | 1 | shared | 1 | mpi |" in text and "; limit " in text
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [list(row["against"]) for row in rows] == [["mpi"]] * 4


@pytest.mark.processes
def test_the_deadline_kills_a_job_that_would_never_end(scaling, tmp_path):
    peer = fake_mpi(tmp_path, f"trap '' TERM; echo $$ > {tmp_path}/pid; exec sleep 1000")
    survey, job = scaling.Survey([2], scaling.STOP_SECONDS + 3), scaling.Job(2, peer)
    survey.run(job)
    assert time.monotonic() >= survey.deadline and not survey.has_room_for(job)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    assert f"Not reached: {job}." in survey.write(tmp_path / "out.md", [job])
