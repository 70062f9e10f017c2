"""Synthesis keeps to its time limit and to the CPU quota."""

from fractions import Fraction

from ortools.sat.python import cp_model

from plait.runtime import hosts
from plait.schedule.collectives import collective_named
from plait.synth import synthesize
from plait.synth.bounds import rounds_of_leg
from plait.synth.problem import Problem
from plait.synth.symmetry import group_of
from plait.topology import Topology
from plait.topology.widths import Widths


def leg_of(collective, name):
    return Problem(collective_named(collective), Widths.of(Topology.named(name)), 0).legs[0]


def test_no_symmetries_are_sought_past_the_deadline():
    leg = leg_of("allgather", "ring:8")
    assert len(group_of(leg)) == 8
    assert group_of(leg, deadline=0) == [tuple(range(8))]


def test_simple_counts_give_the_bound_when_time_is_up():
    leg = leg_of("alltoall", "line:6")
    assert rounds_of_leg(leg, group_of(leg), 60)[0] == 9
    assert Fraction(0) < rounds_of_leg(leg, group_of(leg), -1)[0] < 9


def test_the_solver_keeps_to_the_cpu_quota(monkeypatch):
    def solver(original=cp_model.CpSolver):
        solvers.append(original())
        return solvers[-1]

    solvers = []
    monkeypatch.setattr(hosts, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cp_model, "CpSolver", solver)
    synthesize("allgather", "ring:4", chunks=1, steps=2, rounds=2)
    assert {each.parameters.num_workers for each in solvers} == {1}
