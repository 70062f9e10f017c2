"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import operator
from typing import Any

from plait import _engine
from plait.calls.dtypes import engine_dtype
from plait.calls.operands import Operand
from plait.errors import UsageError
from plait.utils import durations


def integer(value: Any, name: str, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise UsageError(f"{name} is {number}, but must be from {least} to {most}")
    return number


def rank(value: Any, name: str, size: int) -> int:
    return integer(value, name, 0, size - 1)


def timeout(value: Any) -> float | None:
    try:
        return None if value is None else durations.seconds(value)
    except ValueError as error:
        raise UsageError(f"timeout={value!r} is not valid: expected {error}") from None


def reduction(op: Any, operand: Operand) -> int:
    if not isinstance(op, str) or op not in _engine.OPERATORS:
        raise UsageError(f"unknown op {op!r}; choose from {', '.join(_engine.OPERATORS)}")
    number = _engine.OPERATORS.index(op)
    dtype = engine_dtype(operand.dtype)
    if not dtype.reduces_with(number):
        valid = [name for i, name in enumerate(_engine.OPERATORS) if dtype.reduces_with(i)]
        advice = f"choose from {', '.join(valid)}" if valid else "it can be moved but not reduced"
        raise UsageError(f"op {op!r} is not defined for dtype {operand.dtype}; {advice}")
    return number


def counts(values: Any, name: str, size: int) -> list[int]:
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError:
        raise UsageError(f"{name} must be a sequence of integers, not {values!r}") from None
    if len(numbers) != size:
        raise UsageError(f"{name} has {len(numbers)} entries, but the group has {size} ranks")
    if min(numbers) < 0:
        raise UsageError(f"{name} has a negative entry: {min(numbers)}")
    return numbers
