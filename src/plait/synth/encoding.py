"""A leg as a CP-SAT model.

Chunks that go from one rank to one rank are a flow in time for each target: whole numbers on
links, with no name for any chunk, so that equal chunks cannot multiply the search. Any other chunk
has a Boolean for each link and step in which it could be sent. Only one rank of each orbit of the
group has variables, and a link's load is that of its orbit.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ortools.sat.python import cp_model

from plait.schedule.collectives import Piece
from plait.schedule.timetable import Beat, Send
from plait.synth.problem import Leg, Steps
from plait.synth.symmetry import Permutation, moved
from plait.topology.widths import Pair

Variable = cp_model.IntVar
Hop = tuple[int, int, int]
"""Step, source and target."""

_sum = cp_model.LinearExpr.sum


def _is_flow(piece: Piece) -> bool:
    return len(piece.before) == len(piece.after) == 1


def count_variables(leg: Leg, chunks: int, steps: int, group_size: int) -> int:
    """At most."""
    targets = {piece.after for piece in leg.pieces.values() if _is_flow(piece)}
    trees = chunks * sum(not _is_flow(piece) for piece in leg.pieces.values())
    return (len(targets) + trees) * len(leg.widths.links) * steps // group_size


class Encoding:
    """With `direct`, chunks keep to the shortest ways. That and a group may each hide solutions."""

    def __init__(
        self,
        leg: Leg,
        chunks: int,
        steps: int,
        rounds: range,
        group: list[Permutation],
        direct: bool,
    ) -> None:
        self.model = model = cp_model.CpModel()
        self._leg, self._chunks, self._steps, self._group = leg, chunks, steps, group
        self._direct = direct
        self._longest = rounds[-1] - steps + 1
        self._rounds = [model.new_int_var(1, self._longest, "") for _ in range(steps)]
        model.add_linear_constraint(_sum(self._rounds), rounds[0], rounds[-1])
        if len(rounds) > 1:
            model.minimize(_sum(self._rounds))

        stand_ins = {min(member[rank] for member in group) for rank in range(leg.widths.size)}
        self._supplies: dict[int, Counter[int]] = defaultdict(Counter)
        self._trees: list[tuple[Piece, dict[Hop, Variable]]] = []
        for piece in leg.pieces.values():
            if _is_flow(piece) and piece.after <= stand_ins:
                self._supplies[min(piece.after)][min(piece.before)] += chunks
            elif not _is_flow(piece) and min(piece.before) in stand_ins:
                self._trees += ((piece, self._tree(piece)) for _ in range(chunks))
        self._flows = {target: self._flow(target, own) for target, own in self._supplies.items()}
        self._limit_loads()

    def _tree(self, piece: Piece) -> dict[Hop, Variable]:
        model, widths, last = self.model, self._leg.widths, self._steps - 1
        come = self._leg.hops[piece.before]
        to_go = [
            0 if r in piece.after else min(row[t] for t in piece.after)
            for r, row in enumerate(widths.hops)
        ]
        sends: dict[Hop, Variable] = {}
        holds: dict[int, Variable] = {}
        for step in range(self._steps):
            arrivals: dict[int, list[Variable]] = defaultdict(list)
            for near, far in widths.links:
                is_open = not come[near] or near in holds
                is_onward = come[far] == come[near] + 1 if self._direct else come[far] > 0
                if is_open and is_onward and to_go[far] <= last - step:
                    sends[step, near, far] = send = model.new_bool_var("")
                    arrivals[far].append(send)
                    if come[near]:
                        model.add_implication(send, holds[near])
            for rank, arriving in arrivals.items():
                earlier = [holds[rank]] if rank in holds else []
                holds[rank] = model.new_bool_var("")
                model.add_exactly_one([~holds[rank], *earlier, *arriving])
        model.add_bool_and([holds.get(rank, False) for rank in piece.after])
        return sends

    def _flow(self, target: int, supply: Counter[int]) -> dict[Hop, Variable]:
        model, widths = self.model, self._leg.widths
        to_go = [row[target] for row in widths.hops]
        sends: dict[Hop, Variable] = {}
        stock: dict[int, Variable | int] = dict(supply)
        total = supply.total()
        for step in range(self._steps):
            left = self._steps - 1 - step
            leaving: dict[int, list[Variable]] = defaultdict(list)
            arriving: dict[int, list[Variable]] = defaultdict(list)
            for (near, far), width in widths.links.items():
                is_onward = to_go[far] < to_go[near] or not self._direct
                if near in stock and is_onward and to_go[far] <= left:
                    send = model.new_int_var(0, min(total, width * self._longest), "")
                    sends[step, near, far] = send
                    leaving[near].append(send)
                    arriving[far].append(send)
            before, stock = stock, {}
            for rank in sorted({*before, *arriving} - {target}):
                staying = before.get(rank, 0) - _sum(leaving[rank])
                if to_go[rank] > left:
                    model.add(staying == 0)
                    continue
                model.add(staying >= 0)
                stock[rank] = model.new_int_var(0, total, "")
                model.add(stock[rank] == staying + _sum(arriving[rank]))
        return sends

    def _limit_loads(self) -> None:
        widths = self._leg.widths
        orbit = {(a, b): min((g[a], g[b]) for g in self._group) for a, b in widths.links}
        loads: dict[tuple[int, Pair], list[Variable]] = defaultdict(list)
        for sends in (*(sends for _, sends in self._trees), *self._flows.values()):
            for (step, near, far), send in sends.items():
                loads[step, orbit[near, far]].append(send)
        members: list[list[Pair]] = [[] for _ in widths.limits]
        for pair, passed in widths.passed.items():
            for at in passed:
                members[at].append(orbit[pair])
        rows = {
            (limit.width, tuple(sorted(own)))
            for limit, own in zip(widths.limits, members, strict=True)
        }
        for width, pairs in sorted(rows):
            for step, rounds in enumerate(self._rounds):
                if load := [send for pair in pairs for send in loads[step, pair]]:
                    self.model.add(_sum(load) <= width * rounds)

    def solution(self, solver: cp_model.CpSolver) -> Steps:
        addresses: dict[Piece, list[int]] = defaultdict(list)
        for number, piece in self._leg.pieces.items():
            addresses[piece] += range(number * self._chunks, (number + 1) * self._chunks)
        sends: list[list[Send]] = [[] for _ in range(self._steps)]
        for piece, hops in self._ways(solver):
            for member in self._group:
                address = addresses[moved(piece, member)].pop()
                for step, near, far in hops:
                    sends[step].append(Send(address, member[near], member[far]))
        return tuple(
            Beat(solver.value(rounds), tuple(own))
            for rounds, own in zip(self._rounds, sends, strict=True)
        )

    def _ways(self, solver: cp_model.CpSolver) -> Iterator[tuple[Piece, list[Hop]]]:
        for piece, sends in self._trees:
            yield piece, [hop for hop, send in sends.items() if solver.boolean_value(send)]
        for target, sends in self._flows.items():
            left = {hop: count for hop, send in sends.items() if (count := solver.value(send))}
            for source, hops in _paths(self._supplies[target], target, left):
                yield Piece(frozenset([source]), frozenset([target])), hops


def _paths(supply: Counter[int], target: int, flow: dict[Hop, int]) -> list[tuple[int, list[Hop]]]:
    """Each chunk's source and way. One that would come back to a rank waits there instead."""
    waiting: dict[int, list[tuple[int, list[Hop]]]] = defaultdict(list)
    for source, count in supply.items():
        waiting[source] += ((source, []) for _ in range(count))
    for step in sorted({hop[0] for hop in flow}):
        moving = [
            (hop, waiting[hop[1]].pop(0))
            for hop, count in flow.items()
            if hop[0] == step
            for _ in range(count)
        ]
        for hop, (source, hops) in moving:
            visited = [near for _, near, _ in hops]
            way = hops[: visited.index(hop[2])] if hop[2] in visited else [*hops, hop]
            waiting[hop[2]].append((source, way))
    return waiting[target]
