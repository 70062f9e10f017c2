"""The exact search. Restricted models are tried first; only the plain one proves infeasibility."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Iterator
from typing import NamedTuple

from ortools.sat.python import cp_model

from plait.runtime.hosts import usable_cores
from plait.schedule.timetable import Beat, Send
from plait.synth import allreduces
from plait.synth.encoding import Encoding, count_variables
from plait.synth.problem import Leg, Steps
from plait.synth.symmetry import Permutation
from plait.topology.widths import Widths

MAX_VARIABLES = 300_000
"""A larger model takes longer to build than it could repay."""

_SHARE_OF_A_RESTRICTED_MODEL = 0.3
_BUTTERFLY_UP_TO = 16  # ranks


class Answer(NamedTuple):
    steps: Steps | None
    is_proved: bool
    """That no solution has fewer rounds, or that there is none."""


def solve(
    leg: Leg, group: list[Permutation], chunks: int, steps: int, rounds: range, deadline: float
) -> Answer:
    """The solution with the fewest of `rounds`."""
    best = None
    fewer = leg.least_steps + 1
    needs_pipeline = len(leg.hops) == 1
    if steps > fewer and len(rounds) == 1 and not leg.widths.switches and not needs_pipeline:
        # Fewer steps make a smaller model, and a step can be cut between any two of its rounds.
        soon = time.monotonic() + min(
            _SHARE_OF_A_RESTRICTED_MODEL * (deadline - time.monotonic()), 2
        )
        if best := solve(leg, group, chunks, fewer, rounds, soon).steps:
            return Answer(_cut(best, steps, leg.widths), True)
    for members, direct in _restrictions(group):
        is_plain = len(members) == 1 and not direct
        is_in_reach = count_variables(leg, chunks, steps, len(members)) <= MAX_VARIABLES
        if not rounds or not is_in_reach or time.monotonic() >= deadline:
            continue
        encoding = Encoding(leg, chunks, steps, rounds, members, direct)
        share = 1 if is_plain else _SHARE_OF_A_RESTRICTED_MODEL
        solver, status = _run(encoding.model, share * (deadline - time.monotonic()))
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            best = encoding.solution(solver)
            rounds = range(rounds.start, sum(step.rounds for step in best))
        if is_plain and status in (cp_model.OPTIMAL, cp_model.INFEASIBLE):
            return Answer(best, True)
    return Answer(best, not rounds)


def solve_allreduce(
    widths: Widths, chunks: int, steps: int, rounds: range, deadline: float, *, same_bits: bool
) -> Answer:
    """Without legs. With `same_bits`, only where that is sure to give all ranks the same bits."""
    best = None
    is_in_reach = allreduces.count_variables(widths, chunks, steps) <= MAX_VARIABLES
    butterflies = [True] * (widths.size <= _BUTTERFLY_UP_TO and widths.size.bit_count() == 1)
    for butterfly in butterflies + [False] * (not same_bits):
        if not rounds or not is_in_reach or time.monotonic() >= deadline:
            continue
        encoding = allreduces.AllreduceEncoding(widths, chunks, steps, rounds, butterfly=butterfly)
        share = _SHARE_OF_A_RESTRICTED_MODEL if butterfly and not same_bits else 1
        solver, status = _run(encoding.model, share * (deadline - time.monotonic()))
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            best = encoding.solution(solver)
            rounds = range(rounds.start, sum(step.rounds for step in best))
        if not butterfly and status in (cp_model.OPTIMAL, cp_model.INFEASIBLE):
            return Answer(best, True)
    return Answer(best, not rounds)


def _cut(steps: Steps, count: int, widths: Widths) -> Steps:
    """The same sends and rounds in `count` steps."""
    beats = list(steps)
    while len(beats) < count:
        at = max(range(len(beats)), key=lambda at: beats[at].rounds)
        room, first, rest = dict(widths.links), list[Send](), list[Send]()
        for send in beats[at].sends:
            room[send[1:]] -= 1
            (first if room[send[1:]] >= 0 else rest).append(send)
        beats[at : at + 1] = Beat(1, tuple(first)), Beat(beats[at].rounds - 1, tuple(rest))
    return tuple(beats)


def _restrictions(group: list[Permutation]) -> Iterator[tuple[list[Permutation], bool]]:
    for members in [group] * (len(group) > 1) + [group[:1]]:
        yield members, True
        yield members, False


def _run(model: cp_model.CpModel, seconds: float) -> tuple[cp_model.CpSolver, object]:
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = max(seconds, 0.001)
    solver.parameters.num_workers = min(usable_cores(), 8)
    # The solver runs in a thread, so that Ctrl-C reaches Python and ends the whole search.
    solver.parameters.catch_sigint_signal = False
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(solver.solve, model)
        try:
            return solver, running.result()
        finally:
            while not running.done():
                solver.stop_search()
                concurrent.futures.wait([running], 0.05)
