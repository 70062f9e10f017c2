"""Jobs on a machine that has been measured, or is yet to be."""

import hashlib
import json
import os
from unittest import mock

import numpy as np
import pytest

from plait._engine import CopyMethod
from plait.cost.choice import choose
from plait.cost.tuning import Cpu, KiB, MiB
from plait.runtime import cpu_cache, cpu_measurement, hosts
from plait.runtime.cpu_measurement import CpuProfile
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology, platform_of

UNUSUAL = CpuProfile(
    CopyMethod.non_temporal, CopyMethod.memcpy, True, Cpu(4 * MiB, 128 * KiB, True, True)
)
PLAIN = CpuProfile(CopyMethod.vector_loop, CopyMethod.vector_loop)


def start(launch, folders, profiles, transport="shm"):
    """A job whose ranks each find a profile in their cache, or if it is None an empty cache."""

    def prepare(_):
        rank = int(os.environ["RANK"])
        os.environ["XDG_CACHE_HOME"] = str(folders[rank])
        cpu_cache._MEASURING_SECONDS = cpu_cache._WAITING_SECONDS = 20 if profiles[rank] else 2
        if profiles[rank]:
            with mock.patch.object(cpu_measurement, "measure", return_value=profiles[rank]):
                cpu_cache.CpuCache(peer_memory=True).refresh((0, 0))

    job = launch(len(profiles), transport, join=False)
    job.run(prepare)
    job.start_joining()
    job.results()
    return job


def bits_and_algorithms(g):
    found = []
    for count in (300_001, 3_200_001):
        x = np.random.default_rng(g.rank).standard_normal(count - count % g.size)
        for call in (
            lambda x: g.allreduce(x.copy(), op="adasum"),
            lambda x: g.allreduce(x.astype(np.float32)),
            lambda x: g.alltoall(x.reshape(g.size, -1)),
            g.allgather,
        ):
            found.append((hashlib.sha256(call(x)).digest(), g.stats()["algorithm"]))
    return found, g._calls.config.cpu


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_no_bit_and_no_algorithm_depends_on_the_measurement(launch, tmp_path, size):
    def run(name, profiles):
        folders = [tmp_path / f"{name}{rank}" for rank in range(size)]
        return zip(*start(launch, folders, profiles).run(bits_and_algorithms), strict=True)

    expected, _ = run("plain", [PLAIN] * size)
    found, cpus = run("unusual", [UNUSUAL] * size)
    assert (found, set(cpus)) == (expected, {UNUSUAL.cpu})
    found, cpus = run("mixed", [UNUSUAL, *[PLAIN] * (size - 1)])
    assert (found, cpus[:2]) == (expected, (Cpu(4 * MiB), Cpu()))

    # `plait explain` chooses so, and reads no cache.
    topology = assumed_topology([hosts.PeerInfo.of_this_process("", "::1", 0)] * size, Settings())
    platform = platform_of(Settings(), topology)
    explained = choose("allreduce", topology, 4 * 300_000, platform=platform).candidate.name
    assert expected[0][1][1] == explained


def test_the_first_job_measures_for_all_its_ranks(launch, tmp_path):
    job = start(launch, [tmp_path] * 3, [None] * 3)
    assert job.run(lambda g: g.allreduce(np.ones(1))[0]) == [3] * 3
    peers = [hosts.PeerInfo.of_this_process("", "::1", 0) for _ in range(2)]
    versions = [json.loads(path.read_text())["version"] for path in tmp_path.glob("plait/*.json")]
    assert versions == ([1] if hosts.cores_to_measure_on(peers[0], peers) else [])


@pytest.mark.parametrize(("size", "transport"), [(1, "shm"), (2, "tcp"), (2, "mixed")])
def test_a_job_that_shares_no_memory_measures_nothing(launch, tmp_path, size, transport):
    start(launch, [tmp_path] * size, [None] * size, transport)
    assert not list(tmp_path.iterdir())
