"""What synthesis finds, proves, and leaves open."""

import math
import os
import random
import signal
import threading
import time
from fractions import Fraction

import pytest
from support.errors import raises

import plait
from plait.cost import price
from plait.schedule import Custom, Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.timetable import Timetable
from plait.synth import bounds, exact, pareto, synthesize
from plait.synth.problem import Problem
from plait.synth.symmetry import group_of
from plait.topology import Link, Shared, Topology
from plait.topology.widths import Switch, Widths

SYNTHESIZED = [name for name in COLLECTIVES if name not in ("scan", "barrier")]


def shuffled(name, seed=1):
    topology = Topology.named(name)
    return topology.restricted(random.Random(seed).sample(range(topology.size), topology.size))


def random_widths(seed):
    """A one-way ring, further links of any width, and a switch."""
    rng = random.Random(seed)
    size = rng.randint(3, 5)
    links = {(rank, (rank + 1) % size): 1 for rank in range(size)}
    links |= {tuple(rng.sample(range(size), 2)): rng.randint(1, 3) for _ in range(size)}
    sides = (frozenset(rng.sample(range(size), 2)) for _ in range(2))
    return Widths(size, links, [Switch("the switch", *sides, rng.randint(1, 2))])


def assert_sound(result):
    """The verifier has passed it. It must also be what it claims, with no send to spare."""
    if timetable := result.schedule.timetable:
        assert (len(timetable.steps), timetable.rounds) == (result.steps, result.rounds)
        assert timetable.pruned().sends == timetable.sends
    assert result.steps >= result.bounds.steps
    assert result.rounds_per_chunk >= result.bounds.rounds_per_chunk


@pytest.mark.parametrize(
    ("topology", "collective", "counts"),
    [
        ("dgx1", "allgather", (6, 7, 7)),
        ("dgx1", "reduce_scatter", (2, 2, 3)),
        ("dgx1", "allreduce", (48, 6, 14)),
        ("dgx1", "broadcast", (12, 4, 4)),
        ("dgx1", "reduce", (6, 3, 5)),
        ("dgx1", "gather", (6, 3, 7)),
        ("dgx1", "scatter", (5, 6, 6)),
        ("dgx1", "alltoall", (24, 8, 8)),
        ("ring:8", "alltoall", (8, 4, 8)),  # no rotation of one rank's sends solves this
        ("switch:4", "alltoall", (4, 1, 3)),
    ],
)
def test_the_papers_rows_on_relabelled_machines(topology, collective, counts):
    chunks, steps, rounds = counts
    result = synthesize(collective, shuffled(topology), chunks=chunks, steps=steps, rounds=rounds)
    assert (result.status, result.chunks, result.steps, result.rounds) == ("found", *counts)
    assert_sound(result)


@pytest.mark.parametrize(
    ("collective", "counts", "cause"),
    [
        ("allgather", (1, 1, 7), "2 hops"),
        ("allgather", (2, 2, 2), "takes 3 rounds"),
        ("allgather", (3, 2, 4), "the solver proved"),
        ("alltoall", (8, 2, 2), "takes 3 rounds"),
        ("allreduce", (24, 4, 6), "takes 7 rounds"),
        ("allreduce", (3, 2, 2), "the solver proved"),
    ],
)
def test_infeasible_is_proved_with_a_cause(collective, counts, cause):
    chunks, steps, rounds = counts
    result = synthesize(collective, "dgx1", chunks=chunks, steps=steps, rounds=rounds)
    assert (result.status, result.schedule) == ("infeasible", None)
    assert cause in result.reason


def test_a_restricted_model_proves_nothing(monkeypatch):
    monkeypatch.setattr(exact, "MAX_VARIABLES", 1000)  # the symmetric model fits, the plain one not
    assert synthesize("allgather", "dgx1", chunks=3, steps=2, rounds=4).status == "out of time"


def test_out_of_time_is_not_infeasible():
    result = synthesize("allgather", "dgx1", chunks=6, steps=3, rounds=7, time_limit=1e-6)
    assert (result.status, result.schedule) == ("out of time", None)


def test_what_is_left_open_is_least():
    assert [synthesize("allgather", "dgx1", chunks=c, steps=2).rounds for c in (1, 3)] == [2, 5]
    assert synthesize("allgather", "dgx1", chunks=3, rounds=4).steps == 3


@pytest.mark.parametrize(
    ("topology", "collective", "steps", "ratio"),
    [
        ("dgx1", "allgather", 2, "7/6"),
        ("dgx1", "alltoall", 2, "8/3"),
        ("dgx1", "broadcast", 2, "1/6"),
        ("dgx1", "allreduce", 2, "7/24"),
        ("line:4", "allreduce", 3, "1"),
        ("ring:8", "gather", 4, "7/2"),
        ("ring:8", "alltoall", 4, "8"),
        ("dgx2", "alltoall", 1, "15"),
        ("cluster:2x2", "allgather", 1, "2"),
        ("torus:6x6", "allgather", 6, "35/4"),
    ],
)
def test_bounds(topology, collective, steps, ratio):
    result = synthesize(collective, shuffled(topology), steps=1, rounds=1)
    assert result.bounds[:2] == (steps, Fraction(ratio))


@pytest.mark.parametrize(
    ("name", "order"), [("dgx1", 4), ("torus:4x6", 24), ("dgx2", 16), ("star:5", 1)]
)
def test_symmetries_are_found_under_any_numbering(name, order):
    [leg] = Problem(COLLECTIVES["allgather"], Widths.of(shuffled(name)), 0).legs
    assert len(group_of(leg)) == order


def test_a_card_bounds_it_without_the_linear_program(monkeypatch):
    monkeypatch.setattr(bounds, "_by_flows", lambda *_: (Fraction(0), ""))
    result = synthesize("allgather", "cluster:3x2", steps=1, rounds=1)
    assert result.bounds.rounds_per_chunk == 4 and "links into ranks 4, 5" in result.reason


@pytest.mark.parametrize(
    ("topology", "asked", "counts"),
    [
        ("hypercube:3", {"steps": 3}, (1, 3, 3)),  # recursive doubling
        ("line:4", {"chunks": 4, "steps": 7, "rounds": 7}, (4, 7, 7)),  # unequal halves
        ("line:3", {"chunks": 2, "rounds": 3}, (2, 3, 3)),
        ("full:3", {"steps": 1, "rounds": 1}, (1, 1, 1)),
    ],
)
def test_allreduces_that_are_not_two_equal_halves(topology, asked, counts):
    result = synthesize("allreduce", topology, **asked)
    assert (result.chunks, result.steps, result.rounds) == counts
    assert_sound(result)


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_finds_no_allreduce_below_the_bounds(seed):
    widths = random_widths(seed)
    least = synthesize("allreduce", widths.topology(), steps=1, rounds=1).bounds
    rounds = math.ceil(5 * least.rounds_per_chunk) - 1
    for counts in (1, least.steps - 1, range(1, 99)), (5, rounds, range(rounds, rounds + 1)):
        if counts[1]:
            deadline = time.monotonic() + 0.5
            assert not exact.solve_allreduce(widths, *counts, deadline, same_bits=False).steps
    roomy = exact.solve_allreduce(widths, 1, 8, range(40, 41), math.inf, same_bits=False)
    assert Schedule.of(Timetable(COLLECTIVES["allreduce"], 0, 1, roomy.steps, widths), "a").proof


def test_the_frontier_ends_by_itself():
    points = pareto("allgather", "dgx1", most_chunks=6)
    assert [(p.chunks, p.steps, p.rounds) for p in points] == [(2, 2, 3), (6, 3, 7)]
    assert all(point.is_optimal for point in points)
    assert [(p.chunks, p.steps, p.rounds) for p in pareto("alltoall", "dgx1")] == [(24, 2, 8)]


def test_with_no_counts_it_is_quick_for_the_size():
    large, small = (synthesize("allgather", "ring:4", nbytes=n) for n in (1 << 26, 64))
    assert (large.gap, large.is_optimal, small.steps) == (0, True, 2)
    assert small.seconds < price(large.schedule, Topology.named("ring:4"), 64).seconds


def test_a_short_allreduce_takes_few_steps_and_gives_all_the_same_bits():
    result = synthesize("allreduce", shuffled("hypercube:3"), nbytes=8)
    assert result.steps == 3 and result.schedule.proof.identical_bits


def test_beyond_the_solver_packed_trees_give_the_timetable(monkeypatch):
    monkeypatch.setattr(exact, "MAX_VARIABLES", 0)
    result = synthesize("allgather", shuffled("torus:6x6"), steps=11)
    assert 0 < result.gap == pytest.approx(result.rounds / 8.75 - 1) and result.gap < 0.3
    assert_sound(result)


@pytest.mark.parametrize("collective", SYNTHESIZED)
@pytest.mark.parametrize("seed", range(2))
def test_both_methods_on_one_way_links_and_shared_limits(collective, seed):
    topology = random_widths(seed).topology()
    chunks = 2 * (topology.size if collective in ("allreduce", "alltoall") else 1)
    packed = synthesize(collective, topology, chunks=chunks, root=1, nbytes=1 << 34)
    solved = synthesize(collective, topology, chunks=chunks, steps=packed.steps, root=1)
    assert_sound(packed)
    assert_sound(solved)
    assert packed.seconds == price(packed.schedule.unmapped(), topology, 1 << 34).seconds
    assert packed.rounds <= solved.rounds


def test_a_collective_of_the_users_own():
    """Piece 0 may come from either holder, and rank 2 only relays."""
    result = synthesize(Custom(5, [([0, 4], [3]), ([1], [0, 3])]), "line:5", steps=2)
    sends = [step.sends for step in result.schedule.timetable.steps]
    assert (0, 4, 3) in sends[0] + sends[1] and (1, 2, 3) in sends[1]


def test_ctrl_c_keeps_what_was_found():
    def interrupt_the_solver(doing):
        if doing.startswith("solving") and timer.ident is None:
            timer.start()
            threading.Event().wait(10)

    timer = threading.Timer(0, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    try:
        result = synthesize("allgather", "dgx1", nbytes=1 << 17, progress=interrupt_the_solver)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.status, result.was_interrupted, result.is_optimal) == ("found", True, False)
    assert_sound(result)


def test_one_rank_needs_no_sends():
    assert synthesize("allreduce", "host:1").steps == 0


@pytest.mark.parametrize(
    ("collective", "options", "words"),
    [
        ("scan", {}, ["scan"]),
        ("alltoall", {"chunks": 3}, ["multiple of 8"]),
        ("allgather", {"chunks": 0}, ["chunks"]),
        ("allgather", {"chunks": 10**6}, ["the limit is"]),
        ("allgather", {"time_limit": 0}, ["time limit"]),
        ("reduce", {"root": 8}, ["root 8"]),
        (Custom(2, [([0], [1])]), {}, ["2 ranks"]),
    ],
)
def test_mistakes(collective, options, words):
    with raises(plait.UsageError, *words):
        synthesize(collective, "dgx1", **options)


@pytest.mark.parametrize("collective", ["broadcast", Custom(3, [([0], [1, 2])])])
def test_the_bound_holds_for_links_that_the_widths_leave_out(collective):
    links = {(0, 1): Link(bandwidth=1e9), (1, 2): Link(bandwidth=1e9), (0, 2): Link(bandwidth=1e8)}
    links |= {(1, 0): links[0, 1], (2, 1): links[0, 1], (2, 0): links[0, 2]}
    result = synthesize(collective, Topology(range(3), remote=None, links=links), steps=1)
    assert result.bounds[:2] == (1, Fraction(10, 11))
    assert result.status == "infeasible" and "rounded to multiples of 1 GB/s" in result.reason


def test_measured_bandwidths_become_widths():
    rng, dgx1 = random.Random(0), Widths.of(Topology.named("dgx1"))
    links = {
        pair: Link(bandwidth=w * 6e6 * rng.uniform(0.97, 1.03)) for pair, w in dgx1.links.items()
    }
    assert (
        Widths.of(Topology(range(8), remote=Link(bandwidth=1.2e6), links=links)).links == dgx1.links
    )


def test_a_narrow_link_is_kept_where_nothing_else_joins():
    narrow = Shared("the uplink", frozenset([0, 1]), frozenset([2, 3]), 1e8)
    widths = Widths.of(Topology(range(4), remote=Link(bandwidth=1e9), shared=[narrow]))
    assert (widths.links[0, 1], widths.switches[0].width) == (10, 1)
