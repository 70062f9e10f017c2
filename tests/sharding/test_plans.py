"""Layouts and plans, without processes."""

import itertools
import math

import numpy as np
import pytest
from support import corpus
from support.errors import raises
from support.layouts import random_cases

import plait
from plait.schedule.steps import Peer
from plait.sharding import Layout, Partial, Shard, plan
from plait.sharding.programs import ZERO_COPY
from plait.topology import Processor, Topology
from plait.topology.parts import NO_PROCESSOR_LIMITS

SHAPE = (2048, 2048)


def moved(mesh, source, target, shape=SHAPE):
    return plan(shape, "float32", Layout(mesh, source), Layout(mesh, target))


def received(share):
    steps = (step for lane in share.program.phases[0] for step in lane)
    messages = (step for step in steps for source in step.sources if isinstance(source, Peer))
    return sum(share.outputs[step.into[0].first].elements for step in messages)


def test_the_corpus_has_these_boxes_and_bounds():
    for case in corpus.reshard_cases():
        src, dst = (Layout(case["mesh"], case[side]) for side in ("src", "dst"))
        for layout, boxes in ((src, case["src_boxes"]), (dst, case["dst_boxes"])):
            assert [list(map(list, layout.box(case["shape"], r))) for r in layout.ranks] == boxes, (
                case
            )
        assert case["min_recv"] in (None, plan(case["shape"], "float32", src, dst).received), case


def test_random_plans_are_proved_and_receive_just_what_they_lack():
    for shape, src, dst in random_cases(120, 6):
        whole = plan(shape, "int64", src, dst)
        for method in ("direct", "relayed", "spread"):
            proof = whole.schedule(method).proof
            assert proof.uneven and proof.zero_copy == ZERO_COPY, whole
        assert [received(whole.share(rank)) for rank in range(whole.size)] == whole.received
        if len(whole.overlay.terms) == 1:
            numbers = np.arange(math.prod(shape)).reshape(shape)
            held = [
                [
                    set(side.part(numbers, r).flat) if r in side.ranks else set()
                    for r in range(whole.size)
                ]
                for side in (src, dst)
            ]
            assert whole.received == [
                len(after - before) for before, after in zip(*held, strict=True)
            ]


def test_cuts_are_pytorchs():
    assert [Layout(4, "S0").box((5, 3), rank) for rank in (2, 3)] == [
        ((4, 0), (1, 3)),
        ((5, 0), (0, 3)),
    ]
    assert [Layout((2, 2), "S0,S0").box((5,), rank)[1] for rank in range(4)] == [
        (2,),
        (1,),
        (1,),
        (1,),
    ]
    assert [Layout((2, 4), "S0,S0").box((2,), rank)[0][0] for rank in range(8)] == [
        0,
        2,
        2,
        2,
        1,
        2,
        2,
        2,
    ]
    strided = Layout((2, 2), "SS0/2,S0")
    assert [strided.part(np.arange(6), rank).tolist() for rank in range(4)] == [
        [0, 1],
        [3, 4],
        [2],
        [5],
    ]
    assert Layout(2, "SS0/2").part(np.arange(8), 1).tolist() == [2, 3, 6, 7]
    assert Layout((2, 2), [Shard(-1), Partial()], [[3, 1], [2, 0]]).box((4, 6), 2) == (
        (0, 3),
        (4, 3),
    )


def test_the_sending_is_spread_over_the_replicas():
    for whole in (
        moved((2, 2), "R,S0", "S1,R"),
        plan(SHAPE, "f4", Layout(4, "R"), Layout(4, "S0", [4, 5, 6, 7])),
    ):
        shares = [whole.share(rank) for rank in range(4)]
        assert len({sum(block.elements for block in share.inputs) for share in shares}) == 1


@pytest.mark.parametrize(
    ("source", "target"), [("P,P", "R,R"), ("P,R", "R,S0"), ("S0,P", "S0,S1"), ("P,P", "P,R")]
)
def test_a_large_reduction_meets_the_bound(source, target):
    whole = moved((2, 2), source, target)
    method = whole.method(Topology.named("switch:4"))
    assert sum(received(whole.share(rank, method)) for rank in range(4)) == whole.least_received


def test_a_kept_partial_sends_nothing_and_nesting_counts():
    assert moved((2, 2), "R,P", "S1,P", (8, 4)).received == [0] * 4
    nested = [moved((2, 2), "S0,S0", target, (8, 8)) for target in ("S0,R", "R,S0")]
    assert [sum(each.received) for each in nested] == [64, 96]


def test_the_model_relays_for_many_takers_and_not_for_latency():
    switch = Topology.named("switch:8")
    assert plan(SHAPE, "f4", Layout(1, "R"), Layout(8, "R")).method(switch) == "relayed"
    assert [moved(8, "P", "R", (n,)).method(switch) for n in (8, 1 << 20)] == ["direct", "relayed"]


@pytest.mark.parametrize(("name", "slack"), [("host:4", 1), ("switch:4", 1.02)])
def test_no_detour_is_cheaper(name, slack):
    """On a network, a detour with the same bytes may have shorter blocks, and so fewer slices."""
    topology = Topology.named(name)
    plain = [",".join(pair) for pair in itertools.product(["R", "S0", "S1"], repeat=2)]
    seconds = {
        (a, b): moved((2, 2), a, b).price(topology).seconds
        for a in [*plain, "P,P", "S0,P", "P,R"]
        for b in plain
    }
    for (a, b), via in itertools.product(seconds, plain):
        assert seconds[a, b] <= (seconds[a, via] + seconds[via, b]) * slack, (a, via, b)


def test_no_detour_is_cheaper_on_a_mesh_of_four_dimensions():
    start, via, end = "R,S0,R,R", "S1,S0,S1,S1", "S1,R,S1,S1"
    direct, first, second = (
        moved((2, 2, 2, 2), *pair, (64, 64)).price(Topology.named("host:16")).seconds
        for pair in ((start, end), (start, via), (via, end))
    )
    assert direct <= first + second


def test_a_later_axis_costs_its_gaps_and_no_more():
    def ratio(shape, topology):
        first, second = (moved(2, source, "R", shape).price(topology) for source in ("S0", "S1"))
        return second.seconds / first.seconds

    host = Topology.named("host:2")
    assert 1 < ratio(SHAPE, host) < 1.2 < 2 < ratio((1 << 21, 2), host)
    assert ratio(
        SHAPE, host.replace(processor=Processor(strided_copy=math.inf, row_start=math.inf))
    ) == pytest.approx(1)
    # A socket needs it in one piece: beside its own half, a rank packs one and unpacks one.
    only_copies = NO_PROCESSOR_LIMITS._replace(copy=1e3)
    sockets = host.replace(shared_memory=False, processor=only_copies)
    assert ratio(SHAPE, sockets) == pytest.approx(3, rel=1e-3)


def test_uncached_memory_costs_each_byte_read_or_written_and_rows_their_reading():
    def seconds(source, target, **rates):
        topology = Topology.named("host:2").replace(processor=NO_PROCESSOR_LIMITS._replace(**rates))
        return moved(2, source, target, (1024, 4096)).price(topology).copy

    whole = 1024 * 4096 * 4
    assert seconds("S0", "R", uncached_memory=whole) == pytest.approx(1 / 2 + 1)
    # Rows of 8 KiB, of which half is not prefetched.
    assert seconds("S0", "S1", row_start=whole) == pytest.approx(1 / 2 / 2)
    assert seconds("S1", "S0", row_start=whole) == 0


def test_a_price_never_falls_as_the_size_grows():
    for source, target in [("S0", "R"), ("P", "R"), ("S1", "S0")]:
        prices = [
            moved(4, source, target, (4 << n, 64)).price(Topology.named("host:4"))
            for n in range(18)
        ]
        assert sorted(prices) == prices


def test_one_rank_of_a_large_mesh_plans_alone():
    whole = moved((32, 32), "S0,S1", "S1,S0", (4096, 4096))
    assert whole.share(1) is moved((32, 32), "S0,S1", "S1,S0", (4096, 4096)).share(1)
    assert received(whole.share(1)) == whole.received[1] == 128 * 128


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Layout((2, 2), "S0"), ["(2, 2)", "each dimension"]),
        (lambda: Layout(2, "Q"), ["'Q'"]),
        (lambda: Layout(2, "P:mean"), ["'mean'"]),
        (lambda: Layout(0, "R"), ["below 1"]),
        (lambda: Layout(2, "R", [1, 1]), ["different ranks"]),
        (lambda: Layout((2, 2), "P:sum,P:max"), ["mixes"]),
        (lambda: moved(2, "S2", "R"), ["S2"]),
        (lambda: moved(2, "P:sum", "P:avg"), ["same op"]),
        (lambda: moved(2, "R", "P"), ["not made"]),
        (lambda: moved(2, "R", "R", (-1,)), ["below 0"]),
        (lambda: moved(2, "SS0/2000", "SS1/2000", (8000, 8000)), ["limit"]),
    ],
)
def test_mistakes(make, words):
    with raises(plait.UsageError, *words):
        make()
