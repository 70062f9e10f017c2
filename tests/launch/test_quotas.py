"""CPU quotas: finding them in a made-up cgroup tree, and what follows from them."""

import os
import sys

import pytest

from plait.errors import Error
from plait.launch import processes
from plait.runtime import cgroups, hosts
from plait.runtime.cgroups import Quota
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology


@pytest.fixture
def quotas_in(tmp_path, monkeypatch):
    def read(membership, mounts, files):
        top = tmp_path / "control groups"
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        place = str(top).replace(" ", r"\040")
        lines = [f"9 8 0:7 {mount.replace('@', place)}\n" for mount in mounts]
        (tmp_path / "mountinfo").write_text("".join(["1 0 0:1 / / rw - tmpfs  rw\n", *lines]))
        (tmp_path / "cgroup").write_text(membership + "\n")
        monkeypatch.setattr(cgroups, "_PROCESS", str(tmp_path))
        return [quota.cores for quota in cgroups.cpu_quotas()]

    return read


def v2(root="/"):
    return [f"{root} @ rw shared:4 - cgroup2 cgroup2 rw"]


def test_nested_groups_of_v2(quotas_in):
    files = {
        "pod/cpu.max": "50000 100000",
        "pod/box/cpu.max": "max 100000",
        "pod/box/a:b/cpu.max": "150000 50000",
        "other/cpu.max": "1000 100000",
    }
    assert quotas_in("0::/pod/box/a:b", v2() * 2, files) == [3, 0.5]
    assert hosts.usable_cores() == 1
    assert hosts.PeerInfo.of_this_process("", "", 0).quotas == cgroups.cpu_quotas()


def test_v1_beside_v2_in_a_container_that_mounts_its_own_group(quotas_in):
    mounts = [
        "/docker/a @/cpuset rw - cgroup cgroup rw,cpuset",
        "/docker/a @/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        "/ @/unified rw - cgroup2 cgroup2 rw",
    ]
    files = {"cpu/cpu.cfs_quota_us": 250000, "cpu/job/cpu.cfs_quota_us": -1}
    files |= {"cpu/cpu.cfs_period_us": 100000, "cpu/job/cpu.cfs_period_us": 100000}
    assert quotas_in("3:cpu,cpuacct:/docker/a/job\n2:cpuset:/\n0::/", mounts, files) == [2.5]


def test_a_cgroup_namespace(quotas_in):
    assert quotas_in("0::/", v2(), {"cpu.max": "200000 100000"}) == [2]


def test_a_cgroup_namespace_with_the_machines_mount(quotas_in):
    files = {"a/cpu.max": "300000 100000", "a/b/cgroup.procs": os.getpid()}
    files |= {"a/c/cpu.max": "1000 100000", "a/c/cgroup.procs": os.getpid() + 1}
    assert quotas_in("0::/", v2("/../.."), files) == [3]


@pytest.mark.parametrize(
    ("membership", "mounts"),
    [("0::/boxes", v2("/box")), ("0::/../outside", v2()), ("0::/", []), ("", v2())],
)
def test_the_quota_of_another_group_does_not_count(quotas_in, membership, mounts):
    assert quotas_in(membership, mounts, {"cpu.max": "1000 100000"}) == []
    assert hosts.usable_cores() == len(os.sched_getaffinity(0))


def card(*quotas, machine="m", cores=0xFF):
    return hosts.PeerInfo(
        "h", 1, machine, 1, cores, "", "::1", 0, "7", tuple(map(Quota._make, quotas))
    )


@pytest.mark.parametrize(
    ("cards", "throttled", "threads", "cores"),
    [
        ([card()] * 4, False, 8, [8]),
        ([card((1, 2))] * 4, True, 1, [2]),
        ([card((1, 3.5))] * 4, True, 1, [4]),
        ([card((1, 4))] * 4, False, 1, [4]),
        ([card((1, 6))] * 2, False, 3, [6]),
        ([card((1, 0.5)), card()], True, 1, [8]),
        ([card((1, 1)), card((2, 1))], False, 1, [2]),
        ([card((1, 4), (9, 1)), card((2, 4), (9, 1))], True, 1, [1]),
        ([card((1, 1)), card((1, 1), machine="n")], False, 1, [1, 1]),
    ],
)
def test_ranks_under_quotas(cards, throttled, threads, cores):
    assert hosts.decode_peers(each.encode() for each in cards) == cards
    assert hosts.is_throttled(cards[0], cards) == hosts.is_crowded(cards[0], cards) == throttled
    assert hosts.most_threads(cards[0], cards) == threads
    assert list(assumed_topology(cards, Settings()).cores) == cores


def test_ranks_with_too_few_cores_to_use_up_their_quota_are_only_crowded():
    cards = [card((1, 2), cores=0b11)] * 4
    assert hosts.is_crowded(cards[0], cards)
    assert not hosts.is_throttled(cards[0], cards)


@pytest.mark.parametrize("cores", [0, -1, float("nan"), float("inf")])
def test_a_senseless_quota_is_refused(cores):
    with pytest.raises(Error, match="cannot be read"):
        hosts.PeerInfo.decode(card((1, cores)).encode())


@pytest.mark.processes
def test_bound_ranks_get_no_more_cores_than_their_share_of_a_quota(monkeypatch):
    monkeypatch.setenv("PLAIT_THREADS", "2")
    monkeypatch.setattr(processes, "cpu_limit", lambda: 1.5)
    with processes.Processes(1, bind=True) as job:
        code = "import os, sys; sys.exit(len(os.sched_getaffinity(0)))"
        assert job.start([sys.executable, "-c", code], {}).wait() == 1
