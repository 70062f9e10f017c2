"""`plait status`"""

import ctypes
import json
import os
import re
import signal
import threading
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.commands import run_python
from support.errors import raises
from support.job import PATIENCE
from support.process import logged_warnings, until

import plait
from plait.runtime import status


def ask(_, address, secret="", timeout=PATIENCE):
    return status.ask(address, secret, timeout)


def settled(ask_once, condition):
    answers = []
    until(lambda: answers.append(ask_once()) or condition(answers[-1]))
    return answers[-1]


def address_of(job, rank=0):
    return job.run(lambda g: g.address, ranks=[rank])[0]


def sum_up(g):
    return g.allreduce(np.ones(7, "float32"))[0]


def hold_the_gil(_):
    ctypes.PyDLL(None).pause()


def test_the_command_names_a_straggler_that_holds_the_gil(launch):
    job = launch(3)
    address = address_of(job, 2)
    job.run(lambda g: g.barrier())
    job.start(hold_the_gil, ranks=[2])
    job.start(sum_up, ranks=[0, 1])
    settled(
        lambda: ask(None, address),
        lambda found: all((rank.waiting_seconds or 0) > 0.2 for rank in found.ranks[:2]),
    )

    command = "-m", "plait", "status", address, "--timeout", "20"
    shown = run_python(*command)
    _, *rows, _, verdict = shown.stdout.splitlines()
    host = os.uname().nodename
    for rank in range(2):
        row = rf"{rank} +{host} +{job.pid(rank)} +waiting +rank 2 +[\d:]+ \(.* s\) +allreduce"
        assert re.match(row, rows[rank]), shown
    assert re.match(rf"2 +{host} +{job.pid(2)} +running +barrier", rows[2])
    assert verdict == f"Straggler: rank 2 (host {host}, pid {job.pid(2)}) is in no call."

    found = json.loads(run_python(*command, "--json").stdout)
    assert (found["size"], found["stragglers"], found["deadlock"]) == (3, [2], [])
    assert [rank["waits_for"] for rank in found["ranks"]] == [[2], [2], []]
    assert "count=7" in found["ranks"][0]["call"]
    assert found["ranks"][0]["waiting_since"] < time.time() - 0.2


def test_asking_a_busy_job_disturbs_nothing(launch, transport):
    def work(g):
        asked = []
        asker = threading.Thread(target=lambda: asked.extend(ask(g, g.address) for _ in range(10)))
        asker.start()
        while g.allreduce(np.array([asker.is_alive()], "i4"))[0]:
            assert g.allreduce(np.ones(50_000))[-1] == g.size
        g.barrier()
        return [(found.size, found.deadlock) for found in asked]

    assert launch(2, transport).run(work) == [[(2, [])] * 10] * 2


def test_a_stopped_rank_on_another_host_is_named(launch):
    job = launch(4, "mixed", spares=2)
    address = address_of(job, 0)
    job.run(assert_usable)
    job.signal(3, signal.SIGSTOP)
    job.start(sum_up, ranks=range(3))
    for asker in (4, 5):  # one has the key file alone, and for the other the kernel vouches
        found = settled(
            lambda asker=asker: job.run(ask, address, "", 2.0, ranks=[asker])[0],
            lambda found: (
                [rank.state for rank in found.ranks[:3]] == ["waiting"] * 3 and found.stragglers
            ),
        )
        assert (found.stragglers, found.ranks[3].state) == ([3], "unresponsive")
    job.signal(3, signal.SIGCONT)
    job.start(sum_up, ranks=[3])
    assert job.results() == [4] * 4


def test_ranks_that_wait_for_each_other_are_a_deadlock(launch):
    job = launch(3)
    address = address_of(job)
    job.start(lambda g: g.recv(np.ones(1), (g.rank + 1) % 3))
    found = settled(lambda: ask(None, address), lambda found: found.deadlock)
    assert (found.deadlock, found.stragglers) == ([0, 1, 2], [])


def test_the_dead_the_finished_and_a_broken_group_are_shown(launch):
    def lose(g):
        with raises(plait.PeerError):
            g.recv(np.ones(1), 1)
        with raises(plait.PeerError):
            g.barrier()

    job = launch(3)
    address = address_of(job)
    job.run(assert_usable)
    job.kill(1)
    job.run(lose, ranks=[0])
    job.run(lambda g: g.close(), ranks=[2])
    found = settled(lambda: ask(None, address), lambda found: found.ranks[2].state == "finished")
    assert [rank.state for rank in found.ranks] == ["running", "dead", "finished"]
    assert "rank 1" in found.ranks[0].errors[0]
    job.kill(0)
    with raises(plait.PeerError, "it has ended"):
        ask(None, address)


def test_a_grown_job_is_shown_whole(launch):
    job = launch(1, spares=1)
    address = address_of(job)
    assert ask(None, address).size == 1
    job.start(lambda _: plait.join(address), ranks=[1])
    job.run(lambda g: g.grow(1))
    job.results([1])
    assert [rank.pid for rank in ask(None, address).ranks] == [job.pid(0), job.pid(1)]


@pytest.mark.parametrize("asker", [2, 3], ids=["from afar", "on its host"])
def test_it_needs_the_jobs_secret(launch, asker):
    def work(_, address):
        for secret in ("barley", ""):
            with raises(plait.MismatchError, "PLAIT_SECRET"):
                ask(_, address, secret)
        return ask(_, address, "sesame").size

    job = launch(2, "mixed", spares=2, secret="sesame")
    assert job.run(work, address_of(job), ranks=[asker]) == [2]


def test_a_long_waits_warning_has_the_command(launch):
    def work(g):
        with logged_warnings() as warnings, raises(plait.Timeout):
            g.barrier(timeout=1.6)
        return warnings

    job = launch(2)
    [[warning]] = job.run(work, ranks=[0])
    assert warning.endswith(f"plait status {address_of(job)}")


@pytest.mark.processes
def test_a_bad_address_is_refused():
    shown = run_python("-m", "plait", "status", "localhost:29500")
    assert shown.returncode == 2 and "is not the address of a rank" in shown.stderr
