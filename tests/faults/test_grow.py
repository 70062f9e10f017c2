"""A group admits newcomers."""

import contextlib
import gc
import os
import signal
import socket
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.job import PATIENCE
from support.network import INTERFACE
from support.process import descriptors, die, memory, shared_mappings, threads, until

import plait
from plait.formats import save_topology
from plait.topology import Link, Topology


def address_of(job, rank=0):
    return job.run(lambda g: g.address, ranks=[rank])[0]


def join(_, address, settings=None):
    return plait.join(address, **{"timeout": PATIENCE} | (settings or {}))


def grow(g, n=1):
    return g.grow(n)


def pids(g):
    assert_usable(g)
    return g.allgather(np.array([os.getpid()])).tolist()


def admit(job, members, newcomers, address):
    job.start(join, address, ranks=newcomers)
    job.run(grow, len(newcomers), ranks=members)
    job.results(newcomers)


def assert_group_is(job, processes):
    assert job.run(pids, ranks=processes) == [list(map(job.pid, processes))] * len(processes)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("transport", ["shm", "tcp", "mixed", "fabric-rails"])
@pytest.mark.thinned
def test_a_newcomer_gets_the_last_rank(launch, transport, size):
    job = launch(size, transport, spares=1)
    admit(job, range(size), [size], address_of(job, size - 1))
    assert_group_is(job, range(size + 1))
    seen = job.run(lambda g: (g.parent_ranks, g.newcomers), ranks=range(size + 1))
    assert seen == [([*range(size), None], [size])] * (size + 1)


def test_members_leave_loopback_for_a_newcomer_from_another_host(launch, network):
    def init_as_under_plait_run(_):
        os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        return plait.init(interface=INTERFACE if os.environ["RANK"] == "1" else None)

    job = launch(4, "mixed", join=False, spares=2)
    job.run(init_as_under_plait_run, ranks=[0, 1])
    address = address_of(job, 1)
    admit(job, [0, 1], [4], address)
    admit(job, [0, 1, 4], [5], address)
    assert_group_is(job, [0, 1, 4, 5])
    assert job.run(lambda g: g.topology.hosts, ranks=[5]) == [(0, 0, 1, 0)]


def test_an_address_outlives_shrinking_and_growing(launch, transport):
    job = launch(3, transport, spares=3)
    address = address_of(job, 2)
    job.kill(0)
    job.run(lambda g: g.shrink(), ranks=[1, 2])
    admit(job, [1, 2], [3], address)
    admit(job, [1, 2, 3], [4], address)
    assert address_of(job, 2) == address
    job.kill(1)
    job.kill(2)
    job.run(lambda g: g.shrink(), ranks=[3, 4])
    admit(job, [3, 4], [5], address_of(job, 4))
    assert_group_is(job, [3, 4, 5])


def test_a_subgroup_grows_and_its_parent_goes_on(launch, transport):
    def work(g):
        if g.rank != 1:
            larger = g.subgroup([2, 0]).grow(1)
            seen = pids(larger)
            larger.close()
        assert_usable(g)
        return seen if g.rank != 1 else None

    job = launch(3, transport, spares=1)
    job.start(lambda _, address: pids(join(_, address)), address_of(job), ranks=[3])
    seen = [job.pid(2), job.pid(0), job.pid(3)]
    assert [*job.run(work), *job.results([3])] == [seen, None, seen, seen]


def test_newcomers_come_early_late_and_to_different_members(launch, transport):
    job = launch(2, transport, spares=3)
    first, second = address_of(job, 0), address_of(job, 1)
    job.start(join, second, ranks=[2])
    job.run(assert_usable)
    job.start(grow, 3)
    time.sleep(0.1)
    job.start(join, first, ranks=[3])
    time.sleep(0.1)
    assert not any(map(job.has_answered, range(4)))
    job.start(join, second, ranks=[4])
    job.results(range(5))
    [seen, *others] = job.run(pids, ranks=range(5))
    assert others == [seen] * 4 and seen[:2] == [job.pid(0), job.pid(1)]
    assert sorted(seen) == sorted(map(job.pid, range(5)))


def test_one_too_many_waits_for_the_next_time(launch, transport):
    job = launch(2, transport, spares=2)
    job.start(join, address_of(job), ranks=[2, 3])
    time.sleep(0.1)
    job.run(grow)
    until(lambda: job.has_answered(2) or job.has_answered(3))
    first, second = (2, 3) if job.has_answered(2) else (3, 2)
    job.results([first])
    assert_group_is(job, [0, 1, first])
    job.run(grow, ranks=[0, 1, first])
    job.results([second])
    assert_group_is(job, [0, 1, first, second])


def test_too_few_leave_the_group_usable_and_may_come_later(launch, transport):
    def work(g):
        with raises(plait.Timeout, "of 2 newcomers"):
            g.grow(2, timeout=0.1 if g.rank else 60)
        assert_usable(g)

    job = launch(2, transport, spares=1)
    job.start(join, address_of(job), ranks=[2])
    job.run(work)
    job.run(grow)
    job.results([2])
    assert_group_is(job, range(3))


def test_newcomers_that_gave_up_or_died_are_passed_over(launch, transport):
    def give_up(_, address):
        with raises(plait.Timeout, "grow"):
            plait.join(address, timeout=0.2)

    job = launch(2, transport, spares=3)
    address = address_of(job)
    job.start(join, address, ranks=[2])
    job.run(give_up, address, ranks=[3])
    job.kill(2)
    admit(job, [0, 1], [4], address)
    assert_group_is(job, [0, 1, 4])


def die_in(step):
    """Have this process die as it reaches that function of plait's."""
    from plait.launch import admission, growing, newcomer
    from plait.runtime.recovery import Survivors

    owners = admission, growing._Growth, newcomer.Newcomer, Survivors
    [owner] = (each for each in owners if hasattr(each, step))
    setattr(owner, step, lambda *_: die())


@pytest.mark.parametrize("step", ["_open", "commit", "_greet"])
@pytest.mark.thinned
def test_a_newcomer_that_dies_on_the_way_is_replaced(launch, transport, step):
    job = launch(2, transport, spares=2)
    address = address_of(job)
    job.start(lambda _: die_in(step) or join(_, address), ranks=[2])
    job.start(grow)
    assert job.exit_status(2) == -signal.SIGKILL
    job.run(join, address, ranks=[3])
    job.results()
    assert_group_is(job, [0, 1, 3])


@pytest.mark.parametrize("step", ["_wait", "_agree_on_roster", "commit", "_greet"])
@pytest.mark.thinned
def test_a_members_death_gives_all_one_error_and_the_newcomer_waits_on(launch, transport, step):
    def work(g):
        if g.rank == 0:
            die_in(step)
        with raises(plait.PeerError, ranks=[0]):
            g.grow(1)
        return g.shrink().grow(1)

    job = launch(3, transport, spares=1)
    job.start(join, address_of(job, 2), ranks=[3])
    job.start(work)
    job.results([1, 2, 3])
    assert_group_is(job, [1, 2, 3])


def test_a_newcomer_learns_that_its_member_has_ended(launch, transport):
    def work(_, address):
        with raises(plait.PeerError):
            plait.join(address)

    job = launch(2, transport, spares=1)
    job.start(work, address_of(job), ranks=[2])
    time.sleep(0.1)
    job.kill(0)
    job.results([2])


def test_a_port_that_outlives_its_member_is_no_matter_of_keys():
    with socket.create_server(("127.0.0.1", 0)) as other, raises(plait.PeerError, "it has ended"):
        plait.join(f"127.0.0.1:{other.getsockname()[1]}/{'0' * 16}", timeout=5)


def test_ctrl_c_in_grow_frees_the_others(launch):
    def work(g):
        with raises(KeyboardInterrupt) if g.rank else raises(plait.PeerError, ranks=[1]):
            g.grow(1)

    job = launch(2)
    job.run(lambda _: __import__("plait.launch.growing") and None)
    job.start(work)
    time.sleep(0.5)
    job.signal(1, signal.SIGINT)
    job.results()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"secret": "barley"}, []),
        ({}, []),
        ({"secret": "sesame", "transport": "tcp"}, ["transport", "tcp on the newcomer"]),
        ({"secret": "sesame", "encrypt": "off"}, ["encrypt"]),
    ],
    ids=str,
)
def test_a_wrong_key_or_setting_is_refused_and_the_job_waits_on(launch, settings, words):
    def be_refused(_, address):
        with raises(plait.MismatchError, *words):
            join(_, address, settings)

    job = launch(2, spares=1, secret="sesame")
    address = address_of(job)
    job.start(grow)
    job.run(be_refused, address, ranks=[2])
    job.run(join, address, {"secret": "sesame"}, ranks=[2])
    job.results()
    assert_group_is(job, range(3))


def test_a_newcomer_takes_the_jobs_settings_but_never_drops_encryption(launch):
    def be_refused(_, address):
        with raises(plait.MismatchError, "encrypt"):
            join(_, address)

    job = launch(1, "tcp", spares=1, encrypt="off", slice_bytes=1024, timeout=77)
    address = address_of(job)
    job.start(grow)
    job.run(be_refused, address, ranks=[1])
    job.run(join, address, {"encrypt": "off"}, ranks=[1])
    job.results()
    assert_group_is(job, range(2))
    [settings] = job.run(lambda g: g._job.settings, ranks=[1])
    assert (settings.transport, settings.slice_bytes, settings.timeout) == ("tcp", 1024, 77)


def test_mistakes_leave_the_group_usable(launch):
    def work(g):
        with raises(plait.MismatchError, "grow(1) on rank 0", "grow(2) on rank 1"):
            g.grow(g.rank + 1)
        with raises(plait.UsageError if g.rank else plait.MismatchError, "n is -1"):
            g.grow(-1 if g.rank else 1)
        with raises(plait.UsageError, "address"):
            plait.join(g)
        with raises(plait.UsageError):
            plait.join("nowhere")
        assert_usable(g)
        with g.grow(0) as same:
            assert (same.size, same.newcomers) == (2, [])
            assert_usable(same)

    launch(2).run(work)


def test_a_member_that_cannot_listen_tells_all(launch):
    def work(g):
        from plait.launch import growing

        def exhausted(*_, **__):
            raise OSError(24, "Too many open files")

        with pytest.MonkeyPatch.context() as patch:
            if g.rank:
                patch.setattr(growing, "Endpoint", exhausted)
            with raises(plait.Error, "rank 1 cannot listen", "Too many open files"):
                g.grow(1)
        return g.grow(1)

    job = launch(2, spares=1)
    job.start(join, address_of(job), ranks=[2])
    job.run(work)
    job.results([2])
    assert_group_is(job, range(3))


def test_a_calibration_stands_in_the_larger_group(launch, tmp_path):
    given = Topology(range(3), links={(0, 1): Link(1e-3, 1e6)}, card=1e8, name="measured")
    save_topology(given, path := tmp_path / "measured.json")
    job = launch(3, spares=2, topology=path)
    job.kill(0)
    job.run(lambda g: g.shrink(), ranks=[1, 2])
    admit(job, [1, 2], [3], address_of(job, 1))
    assert job.run(lambda g: g.topology, ranks=[1, 2, 3]) == [given.restricted([1, 2, 0])] * 3
    admit(job, [1, 2, 3], [4], address_of(job, 1))
    assert job.run(lambda g: g.topology.name, ranks=[1, 2, 3, 4]) == ["measured"] * 4
    assert_group_is(job, [1, 2, 3, 4])


def test_the_larger_group_multicasts(launch, network):
    def broadcast(g):
        x = g.broadcast(np.full(50_000, g.rank + 1.0), algorithm="multicast")
        return x.sum(), g.stats()["multicast"]["active"]

    for host in network.hosts:
        host.ip(f"route add 224.0.0.0/4 dev {INTERFACE}")
    job = launch(2, "mixed", spares=1, multicast="require")
    admit(job, [0, 1], [2], address_of(job))
    assert job.run(broadcast, ranks=range(3)) == [(50_000, True)] * 3


@pytest.mark.resources
def test_nothing_is_left_of_many_grows(launch, transport):
    def come_and_go(_, address):
        for _ in range(20):
            with join(_, address) as g:
                g.allreduce(plait.zeros(100_000))
                g.barrier()

    def work(g):
        held = []
        g = g.subgroup(range(2))
        for _ in range(20):
            g = g.grow(1)
            g.allreduce(plait.zeros(100_000))
            with contextlib.suppress(plait.PeerError):  # a faster rank's shrink breaks the group
                g.barrier()
            g = g.shrink()
            g.barrier()
            gc.collect()
            held.append((len(descriptors()), threads(), shared_mappings(), memory("VmSize")))
        return np.min(held[5:10], 0), np.min(held[-5:], 0)

    job = launch(2, transport, spares=1)
    job.start(come_and_go, address_of(job), ranks=[2])
    for early, late in job.run(work):
        # Control connections are made only if a rank happens to stall.
        assert (late - early <= [4, 0, 0, 8 << 20]).all(), (early, late)
