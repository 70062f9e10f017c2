"""Any allreduce as a CP-SAT model, whether or not one rank reduces each chunk for all.

A Boolean says whether a rank's slot holds another's share after a step. What arrives is added to
the slot, with no share twice, or else replaces it by a sum that holds all that it held.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from ortools.sat.python import cp_model

from plait.schedule.timetable import Beat, Send
from plait.synth.problem import Steps
from plait.topology.widths import Widths

Variable = cp_model.IntVar
Shares = list[list[Variable]]
"""For each rank, whether it holds each rank's share."""

_sum = cp_model.LinearExpr.sum


def count_variables(widths: Widths, chunks: int, steps: int) -> int:
    return chunks * steps * (len(widths.links) + 2 * widths.size) * (widths.size + 2)


class AllreduceEncoding:
    """With `butterfly`, ranks only swap sums, in a way that gives them all the same bits."""

    def __init__(
        self, widths: Widths, chunks: int, steps: int, rounds: range, *, butterfly: bool
    ) -> None:
        self.model = model = cp_model.CpModel()
        self._widths, self._butterfly = widths, butterfly
        self._rounds = [model.new_int_var(1, rounds[-1] - steps + 1, "") for _ in range(steps)]
        model.add_linear_constraint(_sum(self._rounds), rounds[0], rounds[-1])
        if len(rounds) > 1:
            model.minimize(_sum(self._rounds))
        self._sends: list[dict[Send, Variable]] = [{} for _ in range(steps)]
        ranks = range(widths.size)
        for chunk in range(chunks):
            held = [[model.new_constant(int(rank == own)) for own in ranks] for rank in ranks]
            for step in range(steps):
                held = self._step(chunk, step, held)
            model.add_bool_and(itertools.chain(*held))
        for sends, length in zip(self._sends, self._rounds, strict=True):
            loads = defaultdict(list)
            for send, variable in sends.items():
                for at in widths.passed[send[1:]]:
                    loads[at].append(variable)
            for at, load in loads.items():
                model.add(_sum(load) <= widths.limits[at].width * length)

    def _step(self, chunk: int, step: int, held: Shares) -> Shares:
        model, widths, ranks = self.model, self._widths, range(self._widths.size)
        sends = {pair: model.new_bool_var("") for pair in widths.links}
        self._sends[step] |= {Send(chunk, *pair): send for pair, send in sends.items()}
        after = [[model.new_bool_var("") for _ in ranks] for _ in ranks]
        for rank in ranks:
            arriving = {near: sends[near, rank] for near in ranks if (near, rank) in sends}
            keeps = model.new_bool_var("")
            for own in ranks:
                parts = [self._both(send, held[near][own]) for near, send in arriving.items()]
                kept = self._both(keeps, held[rank][own])
                model.add_exactly_one([~after[rank][own], kept, *parts])
                model.add_implication(held[rank][own], after[rank][own])
            if self._butterfly:
                model.add_bool_and([keeps])
                model.add_at_most_one(arriving.values())
            else:
                self._replace(rank, held, arriving, keeps)
        if self._butterfly:
            for (near, far), send in sends.items():
                model.add(send == sends.get((far, near), 0))
            # Ranks with a share in common hold the same sum.
            for a, b, c in itertools.permutations(ranks, 3):
                model.add_bool_or([~after[a][b], ~after[b][c], after[a][c]])
        return after

    def _replace(
        self, rank: int, held: Shares, arriving: dict[int, Variable], keeps: Variable
    ) -> None:
        """A timetable takes the fullest arrival first, and only that one can replace."""
        model = self.model
        replaces = {near: model.new_bool_var("") for near in arriving}
        model.add_exactly_one([keeps, *replaces.values()])
        for near, chosen in replaces.items():
            model.add_implication(chosen, arriving[near])
            for mine, theirs in zip(held[rank], held[near], strict=True):
                model.add_bool_or([~chosen, ~mine, theirs])
            for other in arriving.keys() - {near}:
                is_first = _sum(held[near]) >= _sum(held[other]) + (other < near)
                model.add(is_first).only_enforce_if([chosen, arriving[other]])

    def _both(self, first: Variable, second: Variable) -> Variable:
        both = self.model.new_bool_var("")
        self.model.add_bool_and([first, second]).only_enforce_if(both)
        self.model.add_bool_or([~first, ~second, both])
        return both

    def solution(self, solver: cp_model.CpSolver) -> Steps:
        return tuple(
            Beat(solver.value(rounds), tuple(sorted(s for s in own if solver.value(own[s]))))
            for rounds, own in zip(self._rounds, self._sends, strict=True)
        )
