"""The trace for Perfetto."""

import json
import sys

import numpy as np
import pytest
from support.errors import raises

import plait


def events_of(job, rank, folder):
    return json.loads((folder / f"plait-{rank}-{job.pid(rank)}.json").read_text())["traceEvents"]


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_each_rank_leaves_a_trace_of_calls_and_steps(launch, transport, tmp_path, ending):
    def work(g):
        g.allreduce(np.ones(1000), algorithm="ring")
        g.broadcast(np.ones(1000), async_op=True).wait()
        if ending == "close":
            g.close()
        sys.exit(0)

    job = launch(2, transport, trace=tmp_path, start="spawn" if ending == "exit" else "forkserver")
    job.start(work)
    assert [job.exit_status(rank) for rank in range(2)] == [0, 0]
    assert len(list(tmp_path.iterdir())) == 2
    for rank in range(2):
        events = [event for event in events_of(job, rank, tmp_path) if event["ph"] != "M"]
        assert all({"name", "ts", "pid", "tid"} <= set(event) for event in events)
        assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")
        names = [event["name"] for event in events]
        calls = [name for name in names if name.startswith(("allreduce", "broadcast"))]
        assert {name[:9] for name in calls} == {"allreduce", "broadcast"}
        assert len(names) > len(calls), "there are no steps"


def test_a_trace_survives_a_peers_death(launch, tmp_path):
    def work(g):
        with g, raises(plait.PeerError):
            g.barrier()

    job = launch(2, trace=tmp_path)
    job.run(lambda g: g.allreduce(np.ones(3)))
    job.kill(1)
    job.run(work, ranks=[0])
    assert any("allreduce" in event["name"] for event in events_of(job, 0, tmp_path))
