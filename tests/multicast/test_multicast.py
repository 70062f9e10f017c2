"""Multicast gives exact results whatever the network does, and ranks give it up together."""

import itertools
import json
import random
import re
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.cases import Call, Case, assert_usable, check
from support.commands import run_python
from support.errors import raises
from support.process import descriptors

import plait
from plait.formats import save_topology
from plait.runtime.multicast import sockets
from plait.runtime.multicast.service import Service
from plait.topology import Topology

pytestmark = pytest.mark.processes

HEADER = struct.Struct("<QIIIHH")  # group, source, number, length, index, version
ROOT = Path(__file__).parents[2]


def cases(lengths=(0, 1, 362, 363, 20_001), **fields):
    return [
        Case(name, (length,), root=length, uneven=uneven, algorithm="multicast", **fields)
        for length in lengths
        for name, uneven in (("broadcast", False), ("allgather", False), ("allgather", True))
    ]


def counters(g):
    return g.stats()["multicast"]


def totals(job):
    every = job.run(counters)
    return {name: sum(each[name] for each in every) for name in every[0] if name != "reason"}


def is_last(datagram):
    *_, length, index, _ = HEADER.unpack_from(datagram)
    return (index + 1) * 1448 >= length


def lose_at_random():
    draw = random.Random(1)
    return lambda datagram: [datagram] * (draw.random() > 0.1)


def reorder():
    draw, held = random.Random(2), []

    def mischief(datagram):
        held.append(datagram)
        return [held.pop(draw.randrange(len(held)))] if len(held) > 9 else []

    return mischief


def replay():
    seen = []
    return lambda datagram: (seen.append(datagram), [seen[len(seen) // 3], datagram])[1]


def spoil(datagram):
    """Copies that are wrong in one field each, and hold other data. The true one comes last."""
    fields, payload = HEADER.unpack_from(datagram), b"\xee" * (len(datagram) - HEADER.size)
    changes = {0: fields[0] ^ 1, 1: 99, 2: fields[2] ^ 1 << 31, 3: 1 << 30, 4: 60_000, 5: 2}
    wrong = [HEADER.pack(*fields[:i], value, *fields[i + 1 :]) for i, value in changes.items()]
    lengths = [datagram[: HEADER.size] + payload[1:], datagram[: HEADER.size] + payload + b"?"]
    return [*(header + payload for header in wrong), *lengths, b"junk", datagram]


@pytest.mark.parametrize(
    ("make", "counter"),
    [
        (lambda: lambda d: [d] * (HEADER.unpack_from(d)[4] > 0), "repaired"),
        (lambda: lambda d: [d] * (not is_last(d)), "repaired"),
        (lose_at_random, "repaired"),
        (lambda: lambda d: [], "repaired"),
        (lambda: lambda d: [d, d], "duplicate"),
        (reorder, "received"),
        (replay, "stale"),
        (lambda: spoil, "foreign"),
    ],
    ids=["first", "last", "some", "all", "twice", "reordered", "stale", "foreign"],
)
def test_results_are_exact(relayed, relay, make, counter):
    job = relayed(3)
    relay.mischief = make()
    job.run(check, cases((200_003, 20_001, 363, 362, 1, 0)))
    assert totals(job)[counter] > 0


@pytest.mark.parametrize(("size", "transport"), [(2, "tcp"), (11, "tcp"), (5, "mixed")])
def test_any_group_and_layout(launch, size, transport):
    """Each source's message numbers wrap on the way, and over eight roots take turns."""
    job = launch(size, transport, multicast="require")
    job.run(check, cases() + cases((70_001,), layouts=("reversed", "contiguous"), async_op=True))
    job.run(check, cases((3,) * 9))
    assert totals(job)["active"] == size
    listeners = [each["received"] > 0 for each in job.run(counters)]
    assert sum(listeners) == (2 if transport == "mixed" else size)


def test_encrypted_datagrams_that_are_altered_or_replayed_are_not_believed(relayed, relay):
    draw, earlier = random.Random(0), []

    def meddle(datagram):
        earlier.append(datagram)
        altered = bytearray(datagram)
        altered[draw.randrange(len(altered))] ^= 1 << draw.randrange(8)
        old = draw.choice(earlier)
        disguised = datagram[: HEADER.size] + old[HEADER.size :]
        return [altered, disguised, old] + [datagram] * (draw.random() < 0.9)

    job = relayed(3, join=False)
    job.run(lambda _: setattr(Service, "encrypts", lambda *_: True))  # though it is on loopback
    job.start_joining()
    job.results()
    relay.mischief = meddle
    job.run(check, cases((20_001, 359, 358, 1)))
    assert totals(job)["foreign"] > 0 and totals(job)["repaired"] > 0


def test_only_the_gaps_are_fetched(relayed, relay):
    job = relayed(2)
    relay.mischief = lambda d: [d] * (HEADER.unpack_from(d)[4] not in (3, 17))
    job.run(check, [Case("broadcast", (30 * 362,), algorithm="multicast")])
    counts = job.run(counters)[1]
    assert counts["received"] + counts["repaired"] == 30
    # If the relay is slow, a request can cross datagrams that are still on their way.
    assert counts["repaired"] >= 2
    job.run(check, [Case("broadcast", (30 * 362,), algorithm="multicast")] * 9)
    assert job.run(lambda g: g.stats()["bytes_sent"]["tcp"])[0] < 300 * 1472


def test_credit_keeps_a_default_buffer_from_overflowing_at_a_late_rank(launch):
    def shrink_buffers(_):
        sockets._WANTED_BUFFER_BYTES = 212_992 // 2
        sockets.Sockets.datagram_bytes = 1472

    def work(g):
        for case in cases((300_000,)):
            time.sleep(0.1 * (g.rank == 1))
            check(g, [case])
        own = {re.sub(r"\D", "", target) for target in descriptors()}
        rows = [line.split() for line in Path("/proc/net/udp").read_text().splitlines()]
        return [int(row[-1]) for row in rows if row[9] in own], counters(g)["received"] > 0

    job = launch(4, "tcp", join=False, multicast="require")
    job.run(shrink_buffers)
    job.start_joining()
    job.results()
    assert job.run(work) == [([0, 0], True)] * 4


def test_overlapping_subgroups_side_by_side(relayed, relay):
    def work(g):
        teams = [g.subgroup(ranks) for ranks in ([0, 1, 2], [3, 2, 1]) if g.rank in ranks]
        for case in cases((40_001, 5), async_op=True):
            calls = [Call(team, case).issue() for team in (*teams, g)]
            for call in calls[:: 1 if g.rank % 2 else -1]:
                call.verify()
        return sum(counters(team)["foreign"] for team in teams)

    job = relayed(4)
    relay.mischief = lose_at_random()
    assert min(job.run(work)) > 0


def test_a_mismatch_leaves_the_group_usable(relayed, relay):
    def work(g):
        for other in ({"algorithm": "ring"}, {"x": np.zeros(5)}) * 2:
            options = {"x": np.zeros(90_000), "algorithm": "multicast"}
            with raises(plait.MismatchError, "rank 1"):
                g.allgather(**options | (other if g.rank == 1 else {}))
            check(g, cases((20_001,)))

    job = relayed(3)
    relay.mischief = lose_at_random()
    job.run(work)


@pytest.mark.parametrize("root", [0, 2])
def test_a_dead_rank_is_named_and_the_survivors_multicast_on(launch, root):
    def work(g):
        with raises(plait.PeerError, ranks=[2]):
            while True:
                g.broadcast(np.zeros(200_000), root=root, algorithm="multicast")
        with g.shrink() as survivors:
            check(survivors, cases((20_001,)))
            return counters(survivors)["active"]

    job = launch(4, "tcp", multicast="require")
    job.start(work)
    time.sleep(0.1)
    job.kill(2)
    assert job.results(job.without(2)) == [True] * 3


def test_all_fall_back_if_the_probe_fails(relayed, relay):
    relay.mischief = lambda datagram: []
    job = relayed(3)
    job.run(check, cases((20_001,)))
    for state in job.run(counters):
        assert (state["active"], state["sent"]) == (False, 0)
        assert re.match(r"rank 0 .* heard none of the datagrams that rank 1", state["reason"])


def test_all_raise_if_it_is_required_and_the_probe_fails(relayed, relay):
    def work(_, settings):
        with raises(plait.Error, "multicast is required", "heard none"):
            plait.init(**settings)

    relay.mischief = lambda datagram: []
    job = relayed(3, "require", join=False)
    job.run(work, job.settings)


def save_slow_network(folder, size):
    save_topology(Topology.cluster(size, gigabits=1), path := folder / "slow.json")
    return str(path)


def test_all_fall_back_in_mid_job_with_calls_queued(relayed, relay, tmp_path):
    def work(g, count):
        case = Case("broadcast", (30_001,), async_op=g.rank != 1)
        calls = [Call(g, case._replace(seed=seed)).issue() for seed in range(count)]
        for call in calls:
            call.verify()
        return g.stats()["algorithm"], counters(g)["reason"]

    job = relayed(4, topology=save_slow_network(tmp_path, 4))
    assert job.run(work, 3) == [("multicast", "")] * 4
    relay.mischief = lambda datagram: []
    [(algorithm, reason)] = set(job.run(work, 70))
    assert algorithm != "multicast" and re.fullmatch(r"rank \d lost most of the datagrams", reason)
    sent = totals(job)["sent"]
    job.run(check, cases((20_001,)))
    assert totals(job)["sent"] == sent


def test_all_raise_in_mid_job_if_it_is_required(relayed, relay):
    def work(g):
        calls = itertools.count()
        with raises(plait.Error, "multicast is required", "lost most of the datagrams"):
            while next(calls) < 100:
                g.allgather(np.zeros(10), algorithm="multicast")
        g.barrier()
        return next(calls)

    job = relayed(3, "require")
    relay.mischief = lambda datagram: []
    assert len(set(job.run(work))) == 1


def test_it_is_off_unless_asked_for(launch):
    def work(g):
        with raises(plait.UsageError, "PLAIT_MULTICAST"):
            g.allgather(np.zeros(1), algorithm="multicast")
        assert_usable(g)
        return counters(g)["reason"]

    assert launch(2, "tcp").run(work) == ["PLAIT_MULTICAST is off"] * 2


def test_one_host_needs_none(launch):
    job = launch(3, multicast="require")
    job.run(check, cases())
    assert {each["reason"] for each in job.run(counters)} == {"the group is on one host"}


def test_closed_groups_leave_no_sockets(launch):
    def work(g):
        check(g, cases((5,)))
        before = sum(target.startswith("socket") for target in descriptors())
        for _ in range(40):
            with g.subgroup(range(g.size)) as team:
                check(team, cases((5,)))
        return sum(target.startswith("socket") for target in descriptors()) - before

    assert max(launch(2, "tcp", multicast="require").run(work)) <= 2  # control connections


@pytest.mark.resources
@pytest.mark.parametrize("loss", [0, 10, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_on_a_switch_with_shaped_and_lossy_links(tmp_path, network, loss):
    """The benchmark checks every result. `network` skips this where namespaces are forbidden."""
    lab = f"--hosts 4 --mbit 1000 --loss {loss} --counters {tmp_path / 'counters'} --timeout 80"
    timing = "--ops allgather --runners multicast --bytes 4M --rounds 2"
    finished = run_python(
        *(ROOT / "benchmarks" / "netlab.py", *lab.split(), "--", sys.executable),
        *(ROOT / "benchmarks" / "line_rate.py", *timing.split()),
        patience=100,
        PLAIT_MULTICAST="auto",
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    sent = [host["sent"] / (3 << 20) for host in json.loads((tmp_path / "counters").read_text())]
    least, most = {0: (1, 1.5), 10: (1, 2.9), 100: (3, 3.5)}[loss]
    assert least <= sum(sent) / 4 <= most, "in blocks a call and host"
