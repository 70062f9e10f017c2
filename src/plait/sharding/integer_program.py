"""An integer program that picks one option of each of several lists, solved by SciPy's HiGHS."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from plait.errors import Timeout

Terms = Mapping[int, float]
"""A coefficient for each of some columns."""

_Give = TypeVar("_Give", bound=Hashable)
_Need = TypeVar("_Need", bound=Hashable)

_INFEASIBLE = 2


class IntegerProgram:
    def __init__(self) -> None:
        self._is_integer: list[bool] = []
        self._most: list[float] = []
        self._rows: list[tuple[float, float, Terms]] = []
        self._causes: dict[int, list[int]] = {}
        self._reals: set[int] = set()

    def _column(self, *, is_integer: bool = False, most: float = 1) -> int:
        self._is_integer.append(is_integer)
        self._most.append(most)
        return len(self._most) - 1

    def real(self) -> int:
        """A column that takes any value from 0 up."""
        self._reals.add(column := self._column(most=math.inf))
        return column

    def choice(self, count: int) -> list[int]:
        """Columns of which exactly one is 1."""
        columns = [self._column(is_integer=True) for _ in range(count)]
        self._rows.append((1, 1, dict.fromkeys(columns, 1)))
        return columns

    def bound(self, column: int, most: float) -> None:
        self._most[column] = most

    def at_most(self, terms: Terms, most: float) -> None:
        self._rows.append((-math.inf, most, terms))

    def moves(
        self,
        gives: Mapping[int, _Give],
        consumers: Sequence[Mapping[int, _Need]],
        is_possible: Callable[[_Give, _Need], bool] = lambda *_: True,
    ) -> dict[tuple[_Give, _Need], int]:
        """A column for each move, which is 1 if the producer gives this and a consumer needs that.

        `gives` and each consumer map the columns of one choice. Consumers that need the same share
        the move. A column for each pair keeps the linear relaxation tight.
        """
        causes: dict[tuple[_Give, _Need], list[int]] = defaultdict(list)
        for needs in {tuple(each.items()): each for each in consumers}.values():
            for pair, column in self._pairs(gives, needs, is_possible).items():
                causes[pair].append(column)
        return {pair: self._any_of(columns) for pair, columns in causes.items()}

    def _pairs(
        self,
        gives: Mapping[int, _Give],
        needs: Mapping[int, _Need],
        is_possible: Callable[[_Give, _Need], bool],
    ) -> dict[tuple[_Give, _Need], int]:
        if gives.keys() == needs.keys():  # one choice sets both
            both = _rows_by({column: (gives[column], needs[column]) for column in gives})
            pairs = {pair: self._column() for pair in both if is_possible(*pair)}
            for pair, column in pairs.items():
                both[pair][column] = 1
            self._rows += [(0, 0, terms) for terms in both.values()]
            return pairs
        giving, needing = _rows_by(gives), _rows_by(needs)
        every = itertools.product(giving, needing)
        pairs = {pair: self._column() for pair in every if is_possible(*pair)}
        for (give, need), column in pairs.items():
            giving[give][column] = needing[need][column] = 1
        self._rows += [(0, 0, terms) for terms in (*giving.values(), *needing.values())]
        return pairs

    def _any_of(self, columns: list[int]) -> int:
        if len(columns) == 1:
            return columns[0]
        self._causes[column := self._column()] = columns
        for cause in columns:
            self.at_most({cause: 1, column: -1}, 0)
        return column

    def minimize(self, costs: Terms, *, gap: float, time_limit: float) -> set[int] | None:
        """The options and moves of the cheapest solution, or of the best found in time.

        None if there is no solution.
        """
        from scipy import optimize, sparse

        objective = np.zeros(len(self._most))
        objective[list(costs)] = list(costs.values())
        least, most, rows = zip(*self._rows, strict=True)
        matrix = sparse.csr_array(
            (
                np.array([value for row in rows for value in row.values()], float),
                np.array([column for row in rows for column in row], np.int32),
                np.cumsum([0, *map(len, rows)], dtype=np.int32),
            ),
            shape=(len(rows), len(objective)),
        )
        result = optimize.milp(
            objective,
            integrality=self._is_integer,
            bounds=optimize.Bounds(0, self._most),
            constraints=optimize.LinearConstraint(matrix, least, most),
            options={"mip_rel_gap": gap, "time_limit": time_limit},
        )
        if result.status == _INFEASIBLE:
            return None
        if result.x is None:
            raise Timeout("the sharding solver found nothing within its time limit")
        taken = set(np.flatnonzero(result.x > 0.5).tolist()) - self._reals - self._causes.keys()
        return taken | {move for move, causes in self._causes.items() if taken.intersection(causes)}


def _rows_by(kinds: Mapping[int, _Give]) -> dict[_Give, dict[int, float]]:
    """For each kind, minus the sum of its columns."""
    rows: dict[_Give, dict[int, float]] = defaultdict(dict)
    for column, kind in kinds.items():
        rows[kind][column] = -1
    return rows
