"""The measurement of the ways of copying, and the file that keeps it."""

import fcntl
import itertools
import json
import math
import os
import time
from pathlib import Path

import numpy as np
import pytest

from plait import _engine
from plait._engine import CopyMethod, TrialPattern
from plait.cost.tuning import Cpu, KiB, MiB
from plait.runtime import cpu_measurement, hosts
from plait.runtime.cpu_cache import CpuCache
from plait.runtime.cpu_measurement import Contests, CpuProfile, Trial
from plait.runtime.tuning_inputs import agreed_cpu

CORES = (sorted(os.sched_getaffinity(0)) * 2)[:2]
UNUSUAL = CpuProfile(
    CopyMethod.non_temporal, CopyMethod.memcpy, True, Cpu(4 * MiB, 128 * KiB, True, True)
)


class Scripted(Contests):
    def __init__(self, seconds_of):
        super().__init__(CORES, math.inf)
        self.seconds_of = seconds_of


def on_an_unusual_machine(trial):
    is_long = trial.array_bytes >= 4 * MiB
    gains = [
        trial.staging_copy == CopyMethod.memcpy,
        trial.output_copy == CopyMethod.non_temporal and is_long,
        trial.slice_bytes == 128 * KiB,
        trial.copies_after_reducing,
        2 * (trial.pattern == TrialPattern.peer_read),
    ]
    return 0.5 ** sum(gains)


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """A list that grows with each measurement. All find `UNUSUAL`."""
    made = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("plait.runtime.cpu_cache._MEASURING_SECONDS", 60)
    monkeypatch.setattr(cpu_measurement, "measure", lambda *_, **__: made.append(1) or UNUSUAL)
    return made


def refreshed(peer_memory=True):
    cache = CpuCache(peer_memory=peer_memory)
    cache.refresh(CORES)
    return cache


def edit(cache, **fields):
    path = Path(cache.path)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_fastest_ways_win():
    contests = Scripted(on_an_unusual_machine)
    assert cpu_measurement.measure(contests, peer_memory=True) == UNUSUAL
    assert contests.are_settled


def test_a_peer_is_not_read_where_the_user_forbids_it():
    patterns = set()
    cpu_measurement.measure(Scripted(lambda t: patterns.add(t.pattern) or 1), peer_memory=False)
    assert patterns == set(TrialPattern) - {TrialPattern.peer_read}


def test_times_that_do_not_repeat_leave_the_defaults():
    falling = (0.8**turn for turn in itertools.count())
    for contests in (Scripted(lambda _: next(falling)), Contests(CORES, deadline=0)):
        assert cpu_measurement.measure(contests, peer_memory=True) == CpuProfile()
        assert not contests.are_settled


def test_one_stall_of_the_default_does_not_oust_it():
    for stalled in range(12):
        turns = itertools.count()

        def seconds_of(trial, turns=turns, stalled=stalled):
            return 9 if next(turns) == stalled else 1 + trial.skew

        trial = Trial(TrialPattern.staged, MiB, KiB, 0, CopyMethod.memcpy, CopyMethod.memcpy)
        ways = {"default": [trial], "slower": [trial._replace(skew=1)]}
        assert Scripted(seconds_of).winner(ways) == "default"


@pytest.mark.parametrize(
    "pattern", [TrialPattern.mapped, TrialPattern.staged, TrialPattern.allreduce]
)
def test_a_trial_keeps_to_its_memory_and_its_deadline(pattern):
    trial = Trial(pattern, MiB, 256 * KiB, 4095, CopyMethod.memcpy, CopyMethod.non_temporal)
    memory = np.zeros(_engine.trial_memory_bytes(MiB) + 4096, np.uint8)
    assert 0 < _engine.time_trial(memory[:-4096], CORES, 2, 60, *trial) < 60
    assert memory.any()
    assert not memory[-4096:].any()
    assert _engine.time_trial(memory, CORES, 2, -1, *trial) == math.inf
    with pytest.raises(ValueError, match="fit its memory"):
        _engine.time_trial(memory[:MiB], CORES, 2, 60, *trial)


def test_a_measurement_is_made_once_for_each_key(measurements, tmp_path):
    assert [refreshed().profile for _ in range(2)] == [UNUSUAL] * 2
    assert len(measurements) == 1
    assert Path(refreshed(peer_memory=False).path).parent == tmp_path / "plait"
    assert len(measurements) == 2


def test_a_rank_takes_what_another_measured_meanwhile(measurements):
    late = CpuCache(peer_memory=True)
    refreshed()
    late.refresh(CORES)
    assert (late.profile, len(measurements)) == (UNUSUAL, 1)


def test_a_rank_does_not_wait_for_ever_for_the_one_that_measures(measurements):
    path = Path(refreshed().path)
    path.unlink()
    with Path(f"{path}.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert refreshed().profile == CpuProfile()
    assert len(measurements) == 1


@pytest.mark.parametrize(
    ("settled", "hours", "is_due"),
    [
        (True, 2, False),
        (True, 200, True),
        (True, -200, True),
        (False, 0.5, False),
        (False, 2, True),
    ],
)
def test_a_noisy_measurement_is_soon_made_again(measurements, settled, hours, is_due):
    edit(refreshed(), settled=settled, time=time.time() - 3600 * hours)
    assert CpuCache(peer_memory=True).is_due == is_due


@pytest.mark.parametrize(
    "damage",
    [
        *(b"", b"\xff{", b"[]", b"{}", b"[" * 5000, {"version": 0}, {"key": "other"}),
        *({"time": "now"}, {"cached_copy": "?"}, {"cached_copy": "non_temporal"}),
        *({"cached_message_bytes": 1}, {"uncached_from_bytes": math.inf}),
    ],
    ids=lambda damage: repr(damage)[:40],
)
def test_a_damaged_file_is_replaced(measurements, damage):
    cache = refreshed()
    edit(cache, **damage) if isinstance(damage, dict) else Path(cache.path).write_bytes(damage)
    assert CpuCache(peer_memory=True).profile == CpuProfile()
    refreshed()
    assert CpuCache(peer_memory=True).profile == UNUSUAL


def test_nothing_is_measured_that_cannot_be_kept(measurements, tmp_path):
    (tmp_path / "plait").touch()
    assert (refreshed().profile, measurements) == (CpuProfile(), [])


def test_slices_follow_the_measurement_only_if_all_ranks_have_it():
    def peer(cpu):
        return hosts.PeerInfo.decode(hosts.PeerInfo.of_this_process("", "::1", 0, cpu).encode())

    own = UNUSUAL.cpu
    assert agreed_cpu(own, [peer(own), peer(own._replace(uncached_from_bytes=MiB))]) == own
    assert agreed_cpu(own, [peer(own), peer(Cpu())]) == Cpu(4 * MiB)
    assert agreed_cpu(own, [peer(own), peer(own)._replace(machine="other")]) == Cpu(4 * MiB)


def test_only_ranks_with_a_neighbour_on_another_core_measure():
    own = hosts.PeerInfo.of_this_process("", "::1", 0)._replace(cores=1 << 5000, quotas=())
    other = own._replace(cores=3 << 5000)
    assert hosts.cores_to_measure_on(own, [own, other]) == (5000, 5001)
    for peers in ([own], [own, own._replace(pid=1)], [own, other._replace(machine="other")]):
        assert hosts.cores_to_measure_on(own, peers) is None
