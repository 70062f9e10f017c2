"""The benchmark accepts right results and gives no speed for wrong ones."""

import functools

import numpy as np
import pytest

from plait.bench import jobs
from plait.bench.libraries import Library
from plait.bench.plan import _OPERATORS, Plan
from plait.bench.timing import measure
from plait.bench.values import _FUNCTIONS, Values


def inputs(plan, ranks, count, turn):
    arrays = np.empty((ranks, count), plan.element)
    for rank, x in enumerate(arrays):
        Values(plan.element, plan.operator, rank, ranks).fill(x, turn)
    return arrays


@pytest.mark.parametrize(
    ("operator", "dtype"), [(op, dtype) for op, dtypes in _OPERATORS.items() for dtype in dtypes]
)
def test_reductions_are_right_in_any_order_and_need_every_rank(operator, dtype):
    plan = Plan([], [], dtype, operator)
    values, arrays = Values(plan.element, operator, 0, 3), inputs(plan, 3, 5000, turn=9)

    def wrong(parts):
        x = functools.reduce(_FUNCTIONS[operator], parts)
        x = (x / 3).astype(x.dtype) if operator == "avg" else x
        return values.count_wrong("allreduce", x, x[:0], 9, 0)

    assert wrong(arrays) == wrong(arrays[::-1]) == 0
    assert wrong(arrays[1:]) > 0


def test_misplaced_and_stale_blocks_are_wrong():
    plan = Plan([], [])
    values, arrays = Values(plan.element, "sum", 1, 3), inputs(plan, 3, 30, turn=4)
    y = arrays[:, 10:20]
    assert values.count_wrong("alltoall", arrays[1], y.flatten(), 4, 0) == 0
    assert values.count_wrong("alltoall", arrays[1], y[::-1].flatten(), 4, 0) == 20
    assert values.count_wrong("alltoall", arrays[1], y.flatten(), 5, 0) == 30


class OneRank(Library):
    """A library that spoils one element of one call."""

    rank, size = 0, 1

    def __init__(self, bad_call):
        self.calls_left = bad_call

    def bind(self, op, x, y, root):
        def call():
            self.calls_left -= 1
            x[-1] += self.calls_left == 0

        return call

    def barrier(self):
        pass

    def share(self, values):
        return values[None]

    def describe(self):
        return "spoiler"


def test_one_wrong_element_in_any_call_takes_the_speed_away():
    plan = Plan(["allreduce"], [64], iters=100)
    (good,), (bad,) = measure(OneRank(-1), plan), measure(OneRank(77), plan)
    assert good.wrong == 0
    assert good.time_us > 0
    row = jobs.combine({"plait": [good, bad, good], "mpi": [good]})
    assert (row.wrong, row.time_us, row.busbw, row.against["mpi"].ratio) == (1, None, None, None)
