"""`plait run` as one of several nodes."""

import os
import subprocess
import sys

import pytest
from support.errors import raises
from support.job import PATIENCE

import plait
from plait.launch.nodes import Node, find_node

SUM = """
import os, numpy, plait
g = plait.init()
place = os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"]
print(g.allreduce(numpy.array([g.rank]))[0], g.topology.hosts, *place)
"""


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "PLAIT_SECRET"]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def on_each_host(network, tmp_path):
    def run(code, *options, **variables):
        (script := tmp_path / "script.py").write_text(code)
        launchers = [
            subprocess.Popen(
                [*host.prefix(), sys.executable, "-m", "plait", "run", *own.split(), script],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for host, own in zip(network.hosts, options, strict=True)
        ]
        try:
            printed = [each.communicate(timeout=3 * PATIENCE)[0] for each in launchers]
        finally:
            for each in launchers:
                each.kill()
        return [each.returncode for each in launchers], printed

    return run


def as_node(number, ranks):
    return f"-n {ranks} --nnodes 2 --node-rank {number} --master-addr 10.77.0.1"


@pytest.mark.processes
def test_two_hosts_form_one_job(on_each_host):
    statuses, printed = on_each_host(SUM, as_node(0, 2), as_node(1, 2), WORLD_SIZE="2")
    assert [sorted(each.splitlines()) for each in printed] == [
        [f"[{rank}] 6 (0, 0, 1, 1) {rank // 2} {rank % 2}" for rank in ranks]
        for ranks in ((0, 1), (2, 3))
    ]
    assert statuses == [0, 0]


@pytest.mark.processes
def test_hosts_that_differ_in_their_ranks_are_told(on_each_host):
    statuses, printed = on_each_host(SUM, as_node(0, 1), as_node(1, 2), PLAIT_TIMEOUT="4")
    assert statuses == [1, 1]
    assert all("disagree on the size: 2 on rank 0; 4 on rank" in each for each in printed), printed


def found(monkeypatch, variables, nodes=None, node_rank=None, master=None, port=None):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    notices = []
    return find_node(2, nodes, node_rank, master, port, notices.append), notices


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "4"},
        {"WORLD_SIZE": "2", "RANK": "0"},
        {"WORLD_SIZE": "2", "MASTER_ADDR": "first"},
    ],
    ids=str,
)
def test_a_larger_job_is_not_split(monkeypatch, variables):
    with raises(plait.UsageError, "WORLD_SIZE", "--nnodes"):
        found(monkeypatch, variables)
    assert found(monkeypatch, variables, nodes=1) == (Node(), [])


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": "2"}, {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}], ids=str
)
def test_what_may_be_a_larger_job_gets_a_notice(monkeypatch, variables):
    node, [notice] = found(monkeypatch, variables)
    assert node == Node() and "--nnodes" in notice


def test_options_stand_over_the_environment(monkeypatch):
    variables = {"NODE_RANK": "2", "MASTER_ADDR": "[fd00::1]", "MASTER_PORT": "1234"}
    assert found(monkeypatch, variables, 3) == (Node(2, 3, "fd00::1", 1234), [])
    assert found(monkeypatch, variables, 3, 0, "first", 99) == (Node(0, 3, "first", 99), [])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ((2, 0), "needs --master-addr"),
        ((2, None, "first"), "needs --node-rank"),
        ((2, 2, "first"), "0 to 1"),
        ((1, 1, "first"), "0 to 0"),
        ((None, 1, "first"), "needs --nnodes"),
        ((None, 0, "first"), "needs --nnodes"),
    ],
    ids=str,
)
def test_mistakes(monkeypatch, options, complaint):
    with raises(plait.UsageError, complaint):
        found(monkeypatch, {}, *options)


@pytest.mark.processes
def test_a_hosts_only_rank_is_started_again_and_finds_the_other_host(on_each_host):
    code = """
import os, plait
g = plait.init()
if not g.newcomers:
    g.barrier()
    g.rank or os._exit(9)
    g = g.shrink().grow(1)
g.barrier()
print("is now", g.rank, g.topology.hosts)
"""
    statuses, printed = on_each_host(code, *(as_node(node, 1) + " --respawn" for node in (0, 1)))
    assert "[0] is now 1 (0, 1)" in printed[0] and "[1] is now 0 (0, 1)" in printed[1], printed
    assert statuses == [0, 0]
