"""Prices against sums done by hand, and what must hold of every price."""

import math
import random

import numpy as np
import pytest

import plait
from plait.cost import price
from plait.cost.bounds import lower_bound
from plait.cost.candidates import candidates
from plait.cost.model import Profile
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Link, Processor, Shared, Topology

MIB = 1 << 20
FREE = Processor(0, 0, 0, 0, *[math.inf] * 8)
INSTANT = Link(latency=0)


def wires_only(size, **options):
    return Topology(range(size), **{"processor": FREE, "remote": INSTANT} | options)


def seconds(collective, name, topology, nbytes, **options):
    return price(name, topology, nbytes, collective=collective, **options).seconds


@pytest.mark.parametrize(
    ("collective", "name", "rounds"),
    [
        ("allreduce", "direct", 1),
        ("allreduce", "direct2", 2),
        ("allreduce", "doubling", 3),
        ("allreduce", "halving", 6),
        ("allreduce", "tree", 6),
        ("allreduce", "ring", 14),
        ("broadcast", "chain", 7),
        ("barrier", "dissemination", 3),
    ],
)
def test_latency_is_paid_once_a_round(collective, name, rounds):
    topology = wires_only(8, remote=Link(latency=1))
    found = price(name, topology, 64, collective=collective)
    assert found.seconds == found.latency == rounds
    assert f"{rounds} round" in found.bottleneck


@pytest.mark.parametrize(
    ("collective", "name", "on_a_card", "on_separate_links"),
    [
        ("allreduce", "ring", 14 / 8, 14 / 8),
        ("allreduce", "direct", 7, 1),
        ("allreduce", "direct2", 14 / 8, 2 / 8),
        ("allgather", "bruck", 7 / 8, 7 / 8),
        ("alltoall", "direct", 7 / 8, 1 / 8),
        ("alltoall", "bruck", 12 / 8, 12 / 8),
        ("broadcast", "tree", 3, 1),
        ("broadcast", "chain", 1, 1),  # since it is pipelined
    ],
)
def test_wire_time_of_long_vectors(collective, name, on_a_card, on_separate_links):
    nbytes = 1 << 32
    card, links = wires_only(8, card=nbytes), wires_only(8, remote=Link(0, nbytes))
    assert seconds(collective, name, card, nbytes) == pytest.approx(on_a_card, rel=0.01)
    assert seconds(collective, name, links, nbytes) == pytest.approx(on_separate_links, rel=0.01)


def test_a_short_vector_cannot_be_pipelined():
    topology = wires_only(8, card=100_000)
    assert seconds("broadcast", "chain", topology, 100_000) == pytest.approx(7, rel=0.01)


def test_what_links_share_is_the_bottleneck():
    uplink = Shared("the uplink", {0, 1}, {2, 3}, MIB)
    found = price("direct", wires_only(4, shared=[uplink]), 4 * MIB, collective="alltoall")
    assert (found.bottleneck, found.seconds) == ("the uplink", pytest.approx(4, rel=0.01))
    assert found.bound.seconds == 4


def test_contention_slows_only_a_card_with_several_senders():
    calm, contended = wires_only(4, card=MIB), wires_only(4, card=MIB, card_contention=0.5)
    for name, factor in [("ring", 1), ("direct", 2)]:
        times = [seconds("allgather", name, each, 4 * MIB) for each in (calm, contended)]
        assert times[1] == pytest.approx(factor * times[0])


def test_ranks_that_share_a_core_add_up():
    processor = FREE._replace(reduce=MIB)
    times = [
        seconds(
            "allreduce",
            "direct",
            wires_only(4, machines=[0] * 4, cores=cores).replace(processor=processor),
            MIB,
        )
        for cores in (4, 2, 1)
    ]
    assert times == pytest.approx([3, 6, 12])


def test_copies_through_scratch_are_counted():
    def detour(p):
        held = p.scratch(p.input)
        p.copy(p.input, held)
        p.copy(held, p.output[p.rank], to=p.others())
        p.recv(1 - p.rank, p.output[1 - p.rank])

    topology = wires_only(2, processor=FREE._replace(copy=MIB))
    found = price(Schedule.build(detour, "allgather", 2), topology, 2 * MIB)
    assert (found.seconds, found.copy, found.bottleneck) == (2, 2, "the core of rank 0")
    assert seconds("allgather", "direct", topology, 2 * MIB) == 1


def test_strided_arrays_and_fresh_memory_cost_their_rates():
    topology = wires_only(2, processor=FREE._replace(strided_copy=MIB, fresh_memory=2 * MIB))
    assert seconds("allgather", "direct", topology, 2 * MIB) == 0
    assert seconds("allgather", "direct", topology, 2 * MIB, strided=True) == 3
    assert seconds("allgather", "direct", topology, 2 * MIB, fresh=True) == 1


def test_a_message_without_a_link_loads_its_whole_route():
    profile = Profile(candidates("broadcast", line := Topology.named("line:4"))[0], line)
    loads = {wire.name: load.chunks for wire, load in profile.wires().items() if load.chunks}
    assert loads == {"link 0→1": 3, "link 1→2": 2, "link 2→3": 1}


def random_topology(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 7)

    def link():
        return Link(draw.uniform(0, 1e-4), 10 ** draw.uniform(6, 10), draw.choice([0, 5e4]))

    def curve():
        return tuple((float(1 << power), 10 ** draw.uniform(9, 11)) for power in (12, 20, 25))

    hosts = [draw.randrange(4) for _ in range(size)]
    return Topology(
        hosts,
        machines=[host // 2 for host in hosts],
        cores=draw.randint(1, 4),
        remote=link(),
        links={tuple(draw.sample(range(size), 2)): link() for _ in range(draw.randrange(4))},
        card=draw.choice([math.inf, 1e8]),
        card_contention=draw.choice([0, 0.2]),
        processor=Processor()._replace(
            **{rate: curve() for rate in ("copy", "reduce", "shm_rate", "tcp_rate", "memory_bus")}
        ),
    )


NAMED = ["dgx1", "ring:5", "star:4", "host:2", "host:16", "cluster:6x4", "torus:9x9"]


@pytest.mark.parametrize(
    "topology", [*map(Topology.named, NAMED), *map(random_topology, range(12))], ids=repr
)
def test_prices_never_fall_nor_beat_the_bound(topology):
    blocks = np.array(sorted({(n << p) + d for p in range(28) for n in (2, 3) for d in (-1, 0)}))
    for collective in COLLECTIVES:
        bounds = None
        for candidate in candidates(collective, topology, topology.size // 2):
            profile = Profile(candidate, topology)
            parts = profile.parts(blocks.astype(float))
            times = parts.sum(0)
            assert (parts >= 0).all() and (np.diff(times) >= -1e-12 * times[1:]).all(), candidate
            bounds = bounds or [
                lower_bound(collective, topology, int(n) * profile.blocks, candidate.root).seconds
                for n in blocks[::27]
            ]
            assert (times[::27] >= np.array(bounds) * (1 - 1e-9)).all(), (
                collective,
                candidate.name,
            )


@pytest.mark.parametrize(
    ("collective", "name", "links_crossed"),
    [("alltoall", "dgx1", 8 / 3), ("allgather", "dgx1", 7 / 6), ("alltoall", "ring:8", 8)],
)
def test_bounds_that_are_known_to_be_attained(collective, name, links_crossed):
    topology = Topology.named(name)
    single = min(link.bandwidth for link in topology.links.values())
    bound = lower_bound(collective, topology, 8 << 30)
    assert bound.seconds == pytest.approx(links_crossed * (1 << 30) / single)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("switch:32", marks=pytest.mark.exhaustive),
        "switch:24",
        "full:16",
        "cluster:8x4",
        "host:32",
    ],
)
def test_a_few_ranks_stand_for_all(name):
    topology, blocks = Topology.named(name), np.array([8.0, 1 << 15, 1 << 26])
    for collective, definition in COLLECTIVES.items():
        for candidate in candidates(collective, topology):
            few, every = (
                Profile(candidate, topology, all_ranks=each).parts(blocks).sum(0)
                for each in (False, True)
            )
            alike = not definition.rooted and collective != "scan" and "tree" not in candidate.name
            alike &= name in ("switch:32", "full:16", "host:32")
            limit = 1.05 if alike else 2.2
            assert np.maximum(few / every, every / few).max() <= limit, (collective, candidate.name)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("ring", 8), {}, "collective="),
        (("spiral", 8), {"collective": "allreduce"}, "choose from direct"),
        (("ring", -1), {"collective": "allreduce"}, "whole number"),
        (("ring", 1.5), {"collective": "allreduce"}, "whole number"),
        (("tree", 8), {"collective": "broadcast", "root": 4}, "root 4"),
    ],
)
def test_bad_questions(arguments, options, words):
    with pytest.raises(plait.UsageError, match=words):
        price(arguments[0], wires_only(4), arguments[1], **options)
