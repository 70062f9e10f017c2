"""The algorithms that care which ranks share a host are proved for many placements."""

import random
from collections import Counter

import pytest

from plait.algorithms import find, multicast, names
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Topology

BY_HOST = [find(each, name) for each in COLLECTIVES for name in names(each, by_host=True)]
every_algorithm = pytest.mark.parametrize(
    "algorithm", BY_HOST, ids=lambda each: f"{each.collective}-{each.name}"
)


def placements():
    for hosts, per_host in [(1, 1), (1, 3), (4, 1), (2, 4), (3, 2), (5, 2), (6, 3)]:
        yield Topology.cluster(hosts, per_host).hosts
    yield (0, 1, 1, 1, 1, 1)
    draw = random.Random(6)
    for size in range(2, 18):
        yield Topology(draw.choices(range(1 + size // 3), k=size)).hosts


@every_algorithm
def test_proved_as_declared(algorithm):
    for hosts in placements():
        size = len(hosts)
        for root in {0, size // 2, size - 1} if COLLECTIVES[algorithm.collective].rooted else {0}:
            schedule = algorithm.schedule(size, root, hosts=hosts)
            proof = schedule.proof
            assert proof.agrees and proof.identical_bits and proof.in_place, (hosts, root)
            assert schedule.width == algorithm.width(size)
            for claim in (
                "uneven",
                "rounds_once",
                "writes_once",
                "zero_copy",
                "zero_copy_in_place",
            ):
                assert getattr(proof, claim) >= getattr(algorithm, claim), (claim, hosts)


def crossing(schedule, hosts):
    """The blocks that each host sends to others, and those that it receives from them."""
    sent, received = Counter(), Counter()
    for program in schedule.programs:
        for lane in (lane for phase in program.phases for lane in phase):
            for step in program.unroll(lane):
                blocks = len(step.like) / program.chunks
                outside = [peer for peer in step.to if hosts[peer.rank] != hosts[program.rank]]
                writes = {p if p.channel != multicast.CHANNEL else None for p in outside}
                sent[hosts[program.rank]] += blocks * len(writes)
                for peer in outside:
                    received[hosts[peer.rank]] += blocks
    return sent, received


@every_algorithm
def test_each_byte_crosses_the_wire_once_a_host(algorithm):
    for hosts in placements():
        size, count = len(hosts), max(hosts) + 1
        _, received = crossing(algorithm.schedule(size, hosts=hosts), hosts)
        least = {
            "allreduce": 2 * (count - 1),
            "reduce": count - 1,
            "broadcast": count - 1,
            "allgather": (count - 1) * size,
            "reduce_scatter": (count - 1) * size,
        }
        assert received.total() == pytest.approx(least[algorithm.collective]), hosts


def test_a_multicast_allgather_sends_each_block_once():
    hosts = (0, 1, 2, 0, 0, 1, 3, 3, 3, 3, 2)
    sent, _ = crossing(find("allgather", "multicast").schedule(len(hosts), hosts=hosts), hosts)
    assert sent == Counter(hosts)
