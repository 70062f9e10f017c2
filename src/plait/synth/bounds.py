"""The fewest steps, and the fewest rounds for each chunk, that any schedule takes.

The rounds are those of the slowest cut, as in `plait explain`. Where a cut may fall short, there is
also a linear program. Chunks for one rank each are flows that add up on a link. A chunk for several
ranks is a flow to each of them, and these flows may share their sends.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

from ortools.linear_solver import pywraplp

from plait.cost.bounds import bottleneck
from plait.cost.cuts import Graph
from plait.schedule.collectives import COLLECTIVES, Collective
from plait.synth.problem import Leg, Problem
from plait.synth.symmetry import Permutation
from plait.topology import Topology
from plait.topology.widths import Pair, Widths, bandwidths

_MAX_VARIABLES = 20_000
_NO_BOUND = Fraction(0), ""


class Bounds(NamedTuple):
    """Lower bounds that hold for every schedule."""

    steps: int
    rounds_per_chunk: Fraction
    """Rounds over the chunks of one block, which is the inverse of bandwidth."""
    steps_cause: str
    """The distance that sets `steps`, in words."""
    rounds_cause: str
    """The links that set `rounds_per_chunk`, in words."""


def as_fraction(value: float) -> Fraction:
    """The simple fraction that `value` stands for, or else one just below it."""
    simple = Fraction(value).limit_denominator(10_000)
    if abs(simple - value) <= 1e-9 * value:
        return simple
    scale = 10 ** max(5 - math.floor(math.log10(value)), 0)
    return Fraction(math.floor(value * scale), scale)


def name_distance(hops: int, source: int, target: int) -> str:
    return f"rank {target} is {hops} hop{'s' * (hops != 1)} from rank {source}"


def is_faithful(widths: Widths, topology: Topology) -> bool:
    """Whether no bandwidth was rounded down, so that a bound for the widths holds for the links."""
    if topology.switches or topology.host_count < topology.size:
        return False
    unit, speeds = widths.unit * (1 + 1e-9), bandwidths(topology)
    limits = [topology.card, *(each.bandwidth for each in topology.shared)]
    return (
        all(speed <= widths.links.get(pair, 0) * unit for pair, speed in speeds.items())
        and all(limit == math.inf or limit <= round(limit / unit) * unit for limit in limits)
        and topology.network().nodes == topology.network(cores=True).nodes
    )


def slowest_intake(collective: Collective, topology: Topology) -> tuple[float, str]:
    """For a collective of the user's: the seconds a byte of the slowest cut that one rank needs."""
    graph, found = Graph(topology.network(), reverse=collective.reduces), [(0.0, "")]
    pieces = collective.pieces(topology.size, 0)
    for rank in range(topology.size):
        if collective.reduces:
            blocks = Counter(min(p.after - {rank} or p.after) for p in pieces if rank in p.before)
        else:
            blocks = Counter(
                min(p.before) for p in pieces if rank in p.after and len(p.before) == 1
            )
        if blocks and (side := graph.slowest(blocks, [rank])):
            crossing = sum(count for holder, count in blocks.items() if holder not in side)
            cause = f"the links on the way {'from' if collective.reduces else 'to'} rank {rank}"
            found.append((crossing / graph.bandwidth_of(graph.edges_into(side)), cause))
    return max(found)


def bounds_of(problem: Problem, group: list[Permutation], seconds: float) -> Bounds:
    """For timetables on the problem's widths, with chunks counted for a block. `group` is
    that of the first leg, whose work every schedule must do, though not before all the rest.
    """
    widths, collective, leg = problem.widths, problem.collective, problem.legs[0]
    steps, source, target = max(
        (leg.hops[before][rank], min(before), rank)
        for before, after in leg.pieces.values()
        for rank in after
    )
    source, target = (target, source) if leg.is_inverted else (source, target)
    if len(problem.legs) > 1:
        pieces = set(collective.pieces(widths.size, problem.root))
        steps, source, target = max(
            (widths.hops[a][b], a, b) for before, after in pieces for a in before for b in after
        )
    found, is_exact = [], False
    if collective.name in COLLECTIVES:
        topology = widths.topology()
        is_exact = collective.name != "alltoall" and topology.network().is_exact
        if cut := bottleneck(collective.name, topology, problem.root):
            blocks = widths.size if collective.per_rank else 1
            found.append((as_fraction(cut.seconds_a_byte * blocks * widths.unit), cut.cause))
    if not is_exact:
        ratio, cause = rounds_of_leg(leg, group, seconds)
        found.append((ratio / problem.granule, cause))
    rounds, cause = max(found, key=lambda bound: bound[0])
    return Bounds(steps, rounds, name_distance(steps, source, target), cause)


def rounds_of_leg(leg: Leg, group: list[Permutation], seconds: float) -> tuple[Fraction, str]:
    """For each chunk of a piece. If the linear program takes over `seconds`, counts stand in."""
    by_sends = Fraction(leg.least_sends, sum(leg.widths.links.values())), "all links together"
    pressures = _pressures(leg)
    by_intake = ((ratio, f"the links of rank {rank}") for rank, ratio in pressures.items())
    every = _by_flows(leg, group, pressures, seconds), by_sends, *by_intake
    return max(every, key=lambda bound: bound[0])


def _pressures(leg: Leg) -> dict[int, Fraction]:
    """The rounds in which each rank could take in what it lacks."""
    widths, intake = leg.widths, Counter[int]()
    for (_, target), width in widths.links.items():
        intake[target] += width
    for each in widths.switches:
        for rank in each.targets if len(each.targets) == 1 else ():
            if all(s in each.sources or (s, rank) not in widths.links for s in range(widths.size)):
                intake[rank] = min(intake[rank], each.width)
    lacking = Counter(rank for piece in leg.pieces.values() for rank in piece.after)
    return {rank: Fraction(count, intake[rank]) for rank, count in lacking.items()}


def _by_flows(
    leg: Leg, group: list[Permutation], pressures: dict[int, Fraction], seconds: float
) -> tuple[Fraction, str]:
    widths, deadline = leg.widths, time.monotonic() + seconds
    # By target, and by whether other ranks need the piece too: the pieces that each set holds.
    supplies: dict[tuple[int, bool], Counter[frozenset[int]]] = defaultdict(Counter)
    stand_ins = {min(member[rank] for member in group) for rank in range(widths.size)}
    for before, after in leg.pieces.values():
        for rank in after & stand_ins:
            supplies[rank, len(after) > 1][before] += 1
    # Leaving targets out keeps it a bound, so a large program has only the hardest pressed.
    pressed = sorted(supplies, key=lambda key: -pressures[key[0]])
    kept = pressed[: max(_MAX_VARIABLES // len(widths.links), 1)]

    solver = pywraplp.Solver.CreateSolver("GLOP")
    rounds = solver.NumVar(0, solver.infinity(), "")
    orbit: dict[Pair, Pair] = {}
    for a, b in widths.links:
        if (a, b) not in orbit:
            images = [(each[a], each[b]) for each in group]
            orbit |= dict.fromkeys(images, min(images))
    if time.monotonic() > deadline:
        return _NO_BOUND
    shared = {pair: solver.NumVar(0, solver.infinity(), "") for pair in set(orbit.values())}
    loads = {pair: [variable] for pair, variable in shared.items()}
    for target, is_shared in kept:
        if time.monotonic() > deadline:
            return _NO_BOUND
        for pair, flow in _flow(solver, leg, target, supplies[target, is_shared]).items():
            if is_shared:
                _row(solver, {flow: 1, shared[orbit[pair]]: -1}, -solver.infinity(), 0)
            else:
                loads[orbit[pair]].append(flow)
    terms: list[Counter[Pair]] = [Counter() for _ in widths.limits]
    for pair, passed in widths.passed.items():
        for at in passed:
            terms[at][orbit[pair]] += 1
    rows = {}
    for (name, width), counts in zip(widths.limits, terms, strict=True):
        if time.monotonic() > deadline:
            return _NO_BOUND
        if (key := (width, frozenset(counts.items()))) not in rows:
            row = {load: count for pair, count in counts.items() for load in loads[pair]}
            rows[key] = name, _row(solver, row | {rounds: -width}, -solver.infinity(), 0)
    solver.SetTimeLimit(max(int((deadline - time.monotonic()) * 1000), 1))
    solver.Minimize(rounds)
    solver.SetSolverSpecificParametersAsString("use_dual_simplex: true")
    if solver.Solve() != solver.OPTIMAL:
        return _NO_BOUND
    binding = [name for name, row in rows.values() if abs(row.dual_value()) > 1e-9]
    if leg.is_inverted:
        reverse = {f"link {a}→{b}": f"link {b}→{a}" for a, b in widths.links}
        binding = [reverse.get(name, name) for name in binding]
    cause = ", ".join(binding[:6]) + " and others" * (len(binding) > 6 or len(group) > 1)
    return as_fraction(rounds.solution_value()), cause


def _flow(solver: Any, leg: Leg, target: int, supply: Counter[frozenset[int]]) -> dict[Pair, Any]:
    flows = {pair: solver.NumVar(0, solver.infinity(), "") for pair in leg.widths.links}
    net_outflow: list[dict[Any, int]] = [{} for _ in range(leg.widths.size)]
    for (near, far), flow in flows.items():
        net_outflow[near][flow], net_outflow[far][flow] = 1, -1
    for holders, count in supply.items():
        shares = {rank: solver.NumVar(0, count, "") for rank in holders}
        _row(solver, dict.fromkeys(shares.values(), 1), count, count)
        for rank, share in shares.items():
            net_outflow[rank][share] = -1
    for rank, terms in enumerate(net_outflow):
        if rank != target:
            _row(solver, terms, 0, 0)
    return flows


def _row(solver: Any, terms: dict[Any, int], least: float, most: float) -> Any:
    row = solver.Constraint(least, most)
    for variable, coefficient in terms.items():
        row.SetCoefficient(variable, coefficient)
    return row
