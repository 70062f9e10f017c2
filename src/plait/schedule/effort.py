"""A bound on the verifier's work, for schedules that come from files.

The unit is the work of following one chunk through one step. Outside `limited` there is no bound.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from plait.errors import UsageError


@dataclass
class _Budget:
    left: float
    refusal: str


_BUDGET: ContextVar[_Budget | None] = ContextVar("budget", default=None)
_SHARE_FOR_A_BONUS = 1 / 4


@contextmanager
def limited(units: int, refusal: str) -> Iterator[None]:
    token = _BUDGET.set(_Budget(units, refusal))
    try:
        with without_collector():
            yield
    finally:
        _BUDGET.reset(token)


@contextmanager
def without_collector() -> Iterator[None]:
    """It would go through all the objects of a large schedule again and again, and free none."""
    was_collecting = gc.isenabled()
    if was_collecting:  # or it could stay off, if another thread has just turned it on
        gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def spend(units: float) -> None:
    """Raises `UsageError` if they are more than is left."""
    if budget := _BUDGET.get():
        budget.left -= units
        if budget.left < 0:
            raise UsageError(budget.refusal)


def if_affordable(proves: Callable[[], bool]) -> bool:
    """For a fact that a schedule can do without: too hard a proof is none, and refuses no file."""
    budget = _BUDGET.get()
    token = _BUDGET.set(budget and _Budget(budget.left * _SHARE_FOR_A_BONUS, budget.refusal))
    try:
        return proves()
    except UsageError:
        return False
    finally:
        _BUDGET.reset(token)
