"""Prices on shared arrays, against sums done by hand."""

import math

import numpy as np
import pytest

from plait.cost import explain, price
from plait.cost.bounds import lower_bound
from plait.cost.candidates import candidates
from plait.cost.model import Profile
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Link, Processor, Topology

MIB = 1 << 20
FREE = Processor(0, 0, 0, 0, *[math.inf] * 8, 0, math.inf, math.inf)


def seconds(collective, name, nbytes=64 * MIB, size=2, shared=True, **constants):
    topology = Topology([0] * size, local=Link(0), processor=FREE._replace(**constants))
    return price(name, topology, nbytes, collective=collective, shared=shared).seconds


@pytest.mark.parametrize(
    ("collective", "name", "size", "is_staged"),
    [
        ("allreduce", "direct2", 4, False),
        ("allreduce", "direct2", 32, False),
        ("alltoall", "direct", 32, False),
        ("allgather", "ring", 4, False),
        ("broadcast", "tree", 4, False),
        ("allreduce", "direct", 2, True),  # it has no proof in place
        ("allreduce", "ring", 4, True),  # a partial sum lies in no array
        ("allgather", "bruck", 4, False),
    ],
)
def test_only_what_is_proved_skips_staging(collective, name, size, is_staged):
    def grows(shared):  # a long call never costs less than the longest that is staged
        short, long = (
            seconds(collective, name, n * MIB, size, shared, shm_rate=MIB) for n in (32, 64)
        )
        return long > 1.5 * short

    assert grows(shared=True) == is_staged
    assert grows(shared=False)


def test_short_messages_are_staged():
    times = [seconds("alltoall", "direct", 4096, shared=s, shm_rate=MIB) for s in (False, True)]
    assert times[0] == times[1] > 0


def test_reading_and_reducing_are_one_pass():
    assert seconds("alltoall", "direct", shared_read_rate=MIB) == pytest.approx(32)
    for rates, time in [((MIB, 2 * MIB), 32), ((2 * MIB, MIB / 2), 64)]:
        found = seconds("reduce_scatter", "direct", shared_read_rate=rates[0], reduce=rates[1])
        assert found == pytest.approx(time)


def test_an_idle_sender_copies_half():
    assert seconds("broadcast", "direct", shared_read_rate=MIB) == pytest.approx(32)
    assert seconds("broadcast", "direct", size=4, shared_read_rate=MIB) == pytest.approx(64)


def test_writing_over_what_a_peer_has_read_costs_its_rate():
    assert seconds("allreduce", "direct2", shared_write_rate=MIB) == pytest.approx(64)
    assert seconds("alltoall", "direct", shared_write_rate=MIB) == 0


def test_only_one_pass_of_short_messages_needs_no_setup():
    calls = [("direct", 1024), ("direct", 2048), ("direct2", 8)]
    assert [seconds("allreduce", *call, shared=False, setup=1) for call in calls] == [0, 1, 1]


@pytest.mark.parametrize("name", ["host:2", "host:5", "host:16", "cluster:3x2"])
def test_prices_never_fall_nor_beat_the_bound(name):
    topology = Topology.named(name)
    topology = topology.replace(processor=topology.processor._replace(setup=2e-7))
    blocks = np.array(sorted({(n << p) + d for p in range(28) for n in (2, 3) for d in (-1, 0)}))
    for collective in COLLECTIVES:
        for candidate in candidates(collective, topology):
            profile = Profile(candidate, topology, shared=True)
            parts = profile.parts(blocks.astype(float))
            times = parts.sum(0)
            assert (parts >= 0).all() and (np.diff(times) >= -1e-12 * times[1:]).all(), candidate
            for block, time in zip(blocks[::27].tolist(), times[::27], strict=True):
                bound = lower_bound(collective, topology, block * profile.blocks, shared=True)
                assert time >= bound.seconds * (1 - 1e-9), candidate


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_the_choice_is_that_for_ordinary_arrays(collective):
    for name in ("host:4", "switch:4"):
        ordinary, shared = (
            explain(collective, 16 * MIB, Topology.named(name), shared=s) for s in (False, True)
        )
        assert shared.chosen == ordinary.chosen
        before, after = (each.candidates[0].price.seconds for each in (ordinary, shared))
        assert after <= before if name == "host:4" else after == before
