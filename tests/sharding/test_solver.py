"""The sharding solver, against brute force."""

import itertools
import math
import random

import pytest
from support.errors import raises

import plait
from plait.sharding import Layout
from plait.sharding.graph import Need, Operator, Option, Rates
from plait.sharding.solver import Pricer, solve
from plait.topology import Processor, Topology

R, S0, S1, P = (Layout(2, text) for text in ("R", "S0", "S1", "P"))
HOST, RATES = Topology.named("host:2"), Rates(1e10, 1e10)


def random_graph(seed):
    rng, operators = random.Random(seed), []
    for number in range(6):
        inputs = tuple(each.name for each in rng.sample(operators, min(number, rng.randint(1, 2))))
        options = tuple(
            Option(
                f"way {way}",
                rng.choice([R, S0, S1, P]),
                tuple(Need(rng.choice([R, S0, S1]), rng.choice([None, P])) for _ in inputs),
                flops=rng.uniform(0, 2e6),
                memory=rng.randint(0, 9),
            )
            for way in range(3)
        )
        operators.append(Operator(f"op {number}", (512, 512), "float32", options, inputs, seed % 2))
    return operators


@pytest.mark.parametrize("seed", range(8))
def test_it_matches_brute_force(seed):
    operators, pricer = random_graph(seed), Pricer(HOST, RATES)
    names = [each.name for each in operators]
    every = [
        pricer.total(operators, dict(zip(names, options, strict=True)))
        for options in itertools.product(*(each.options for each in operators))
    ]
    smallest = min(each.memory for each in every)
    for limit, pins in [(None, {}), (smallest + 6, {}), (smallest, {}), (None, {"op 2": "way 1"})]:
        allowed = [
            each.compute + each.moves
            for each in every
            if each.memory <= (limit or math.inf)
            and all(each.choices[k].name == v for k, v in pins.items())
        ]
        found = solve(operators, HOST, RATES, memory_limit=limit, pins=pins)
        assert found.compute + found.moves == pytest.approx(min(allowed), rel=1e-4)
        assert found.memory <= (limit or math.inf)
    with raises(plait.UsageError, f"the smallest limit is {smallest}"):
        solve(operators, HOST, RATES, memory_limit=smallest - 1)


def test_copies_change_the_choice():
    """Splitting the columns computes faster, but leaves rows too short to gather quickly."""
    options = Option("rows", S0, flops=1.1e7), Option("columns", S1, flops=1e7)
    operators = [
        Operator("make", (1 << 20, 4), "float32", options),
        Operator("use", (), "float32", (Option("whole", R, (Need(R),)),), ("make",)),
    ]
    free = HOST.replace(processor=Processor(copy=math.inf, strided_copy=math.inf))
    assert [solve(operators, each, RATES).choices["make"].name for each in (HOST, free)] == [
        "rows",
        "columns",
    ]


def test_mistakes():
    operators = random_graph(0)
    with raises(plait.UsageError, "way 0"):
        solve(operators, HOST, RATES, pins={"op 1": "sideways"})
    with raises(plait.UsageError, "'op 9'"):
        solve(operators, HOST, RATES, pins={"op 9": "way 0"})
    with raises(plait.UsageError, "inputs before it"):
        solve(operators[::-1], HOST, RATES)
