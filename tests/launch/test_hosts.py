"""Which launcher is found, and which addresses ranks on several hosts use."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.errors import raises
from support.process import descriptors, logged_warnings
from support.stores import FolderStore, Rank

import plait
from plait.launch import addresses, environment, rendezvous, slurm

SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
LONE_SRUN = SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "4"}
OMPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "6"}


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("given", "place"),
    [
        (SRUN, (3, 8)),
        (SRUN | {"WORLD_SIZE": "8", "MASTER_ADDR": "node1"}, (3, 8)),
        (SRUN | PMI, (3, 8)),
        (SRUN | PMI | {"MPI_LOCALNRANKS": "2"}, (1, 4)),
        (SRUN | OMPI, (2, 6)),
        (SRUN | OMPI | {"RANK": "0", "WORLD_SIZE": "2"}, (0, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"PBS_JOBID": "1.head", "PBS_TASKNUM": "1", "PBS_NP": "8"}, (0, 1)),
        ({"LSB_JOBID": "1", "LSB_DJOB_NUMPROC": "8", "MP_PROCS": "8"}, (0, 1)),
        (LONE_SRUN | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, (0, 1)),
        (LONE_SRUN | {"PMI_RANK": "0", "PMI_SIZE": "4"}, (0, 4)),
        (SRUN | {"PALS_RANKID": "3", "ALPS_APP_PE": "3"}, (3, 8)),
        (SRUN | PMI | {"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "4"}, (1, 4)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "4", "PMIX_RANK": "1"}, (1, 4)),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "4"}, (1, 4)),
        ({"MP_CHILD": "1", "MP_PROCS": "4"}, (1, 4)),
        ({"PALS_RANKID": "1", "WORLD_SIZE": "4"}, (1, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, given, place):
    variables |= given
    assert environment.place(None, None, has_store=False)[:2] == place


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("alone", "alone"),
        ("b,a", "b"),
        ("node[007-012,3],x", "node007"),
        ("r[2,5]n[08-10].ib,login[1-2]", "r2n08.ib"),
    ],
)
def test_slurms_first_node(nodes, first):
    assert slurm.first_node(nodes) == first


def test_steps_whose_ports_collide_never_meet():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [a.getsockname()[1], b.getsockname()[1]]
    with ThreadPoolExecutor(4) as pool:

        def start(rank, step):
            venue = rendezvous.Venue("127.0.0.1", ports, job=step)
            return pool.submit(rendezvous.meet, Rank(rank, 2, step=step), venue)

        started = [start(rank, step) for rank in (0, 1) for step in ("step 1.0", "step 2.0")]
        keys = [each.result().key for each in started]
    assert keys[0] == keys[2] != keys[1] == keys[3]


def total(g):
    return int(g.allreduce(np.array([g.rank + 1]))[0]), g.topology.host_count


def test_ipv6_with_multicast(launch, network):
    for number, host in enumerate(network.hosts):
        host.ip("address flush dev cable")
        host.ip(f"address add fd77::{number + 1}/64 dev cable nodad")

    def work(_):
        os.environ["MASTER_ADDR"] = "[fd77::1]"
        with plait.init(timeout=20, multicast="require") as g:
            gathered = g.allgather(np.full(50_000, g.rank), algorithm="multicast")
            assert (gathered == np.repeat(range(g.size), 50_000)).all()
            return total(g), g.stats()["multicast"]["received"] > 0

    results = launch(4, "mixed", join=False).run(work)
    assert results == [((10, 2), listens) for listens in (True, False, True, False)]


def resolve_master(*answers):
    """In this process, let any name stand for each of `answers` in turn, the last for good."""
    left = list(answers)

    def getaddrinfo(*_, **__):
        if (ips := left.pop(0) if len(left) > 1 else left[0]) is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(None, None, None, "", (ip, 0)) for ip in ips]

    socket.getaddrinfo = getaddrinfo
    os.environ["MASTER_ADDR"] = "master"


@pytest.mark.parametrize("in_store", [False, True])
@pytest.mark.parametrize("without_ipv4", [(0, 1), (1,)])
def test_a_master_with_both_records_and_hosts_without_ipv4(
    launch, network, tmp_path, in_store, without_ipv4
):
    for number, host in enumerate(network.hosts):
        if number in without_ipv4:
            host.ip("-4 address flush dev cable")
        host.ip(f"address add fd77::{number + 1}/64 dev cable nodad")

    def work(_):
        resolve_master(["10.77.0.1", "fd77::1"])
        (store := FolderStore(tmp_path)).host = "master"
        with plait.init(timeout=20, store=store if in_store else None) as g:
            return total(g)

    assert launch(4, "mixed", join=False).run(work) == [(10, 2)] * 4


@pytest.mark.parametrize(
    "own",
    [
        {"MASTER_ADDR": "0.0.0.0"},
        {"MASTER_ADDR": "::"},
        {"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "2"},
    ],
)
def test_the_masters_host_need_not_know_its_own_address(launch, own):
    def work(_):
        os.environ.update(own if int(os.environ["RANK"]) < 2 else {})
        with plait.init(timeout=20) as g:
            return total(g)

    assert launch(4, "mixed", join=False).run(work) == [(10, 2)] * 4


@pytest.mark.parametrize("local_size", ["1", "2"])
def test_the_counts_of_another_launcher_mislead_nobody(launch, network, tmp_path, local_size):
    network.hosts[1].ip("link add name other type veth peer name unused")
    network.hosts[1].ip("address add 172.17.0.1/24 dev other")

    def work(_):
        rank = int(os.environ["RANK"])
        os.environ.update(RANK="0", WORLD_SIZE=local_size, LOCAL_WORLD_SIZE=local_size)
        (store := FolderStore(tmp_path)).host = "10.77.0.1"
        with plait.init(store=store, rank=rank, size=2, timeout=20) as g:
            return total(g)

    assert launch(2, "mixed", join=False).run(work) == [(3, 2)] * 2


def test_a_name_is_awaited_for_the_whole_timeout(monkeypatch):
    now = 0.0

    def look_up(_):
        nonlocal now
        if (now := now + 100) < 300:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return ["192.0.2.1"]

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(addresses, "look_up", look_up)
    with raises(plait.UsageError, "cannot resolve", "'master'"):
        addresses.resolve("master", 50, one_machine=False)
    with logged_warnings() as warnings:
        assert addresses.resolve("master", 1800, one_machine=False) == ["192.0.2.1"]
    assert "'master', to resolve" in warnings[0]


def test_a_name_that_moves_is_followed(launch):
    def work(_):
        stale = [None, ["10.77.0.2"]] if os.environ["RANK"] == "1" else []
        resolve_master(*stale, ["10.77.0.1"])
        with plait.init(timeout=20) as g:
            return total(g)

    assert launch(2, "mixed", join=False).run(work) == [(3, 2)] * 2


def test_a_store_without_an_address(launch, tmp_path):
    def work(_):
        with plait.init(store=FolderStore(tmp_path), timeout=20) as g:
            return total(g)

    assert launch(4, "mixed", join=False).run(work) == [(10, 2)] * 4


def test_a_rank_that_cannot_tell_its_interface_says_what_it_tried(launch, network, tmp_path):
    second = network.hosts[1]
    second.ip("link add name other type veth peer name unused")
    second.ip("address add 172.17.0.1/24 dev other")

    def work(_):
        words = "rank 1", "the default route", "PLAIT_INTERFACE", "127.0.0.1 (lo)", "(cable)"
        with raises(plait.UsageError, *words):
            plait.init(store=FolderStore(tmp_path), timeout=20)
        with plait.init(store=FolderStore(tmp_path), timeout=20, interface="cable") as g:
            return total(g)

    assert launch(2, "mixed", join=False).run(work) == [(3, 2)] * 2


def test_an_interface_that_peers_cannot_reach_is_shown(launch, network):
    for number, host in enumerate(network.hosts):
        host.ip("link add name other type veth peer name unused")
        host.ip(f"address add 172.17.{number}.1/24 dev other")

    def work(g):
        with raises(plait.Timeout, "Network is unreachable", f"at 172.17.{1 - g.rank}.1 port"):
            g.barrier(timeout=0.3)

    launch(2, "mixed", interface="other").run(work)


@pytest.mark.resources
def test_start_up_does_not_grow_with_the_square_of_the_ranks(launch, tmp_path):
    def join(_):
        store, before = FolderStore(tmp_path), len(descriptors())
        g = plait.init(store=store, transport="tcp")
        sys.joined = g, len(descriptors())  # the rank's next work goes on from here
        return sys.joined[1] - before, store.writes

    def connect(_):
        g, before = sys.joined
        with g:
            assert total(g) == (64 * 65 // 2, 1)
            connections = len(descriptors()) - before
            g.allreduce(np.zeros(1))
        return connections

    job = launch(64, join=False)
    unconnected, writes = zip(*job.run(join), strict=True)  # before any rank connects to another
    connections = job.run(connect)
    assert max(unconnected) <= 7  # a listener, the door's two, and their threads' doorbells
    assert sum(connections) <= 64 * 4 * 6  # data and control, both ways, to log2(64) peers
    assert sum(writes) <= 64 * 7
