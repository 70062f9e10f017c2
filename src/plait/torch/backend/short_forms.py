"""The overloads of a process group's methods, such as `group.allreduce(tensor, op)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def long_form(
    options_type: type, depths: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments in the form that torch itself passes: the data, and then the options.

    `depths` tells how many lists each of the former lies in.
    """
    named = [kwargs[name] for name in sorted(kwargs.keys() - _FIELDS.keys(), key=_position)]
    given = sorted([*args, *named], key=lambda value: isinstance(value, options_type))
    data, rest = given[: len(depths)], given[len(depths) :]
    if len(data) < len(depths):
        raise TypeError(f"expected {len(depths)} arguments before the options, not {len(data)}")
    options = rest[0] if rest else None
    if not isinstance(options, options_type):
        options = options_type()
        names = [name for name, field in _FIELDS.items() if hasattr(options, field)]
        if len(rest) > len(names):
            raise TypeError(f"too many arguments; the options are {', '.join(names)}")
        for name, value in [*zip(names, rest, strict=False), *kwargs.items()]:
            if name in _FIELDS and value is not None:
                setattr(options, _FIELDS[name], value)
    return (*map(_nested, data, depths), options)


def _position(name: str) -> tuple[bool, bool]:
    return "split" in name, not name.startswith("output")


def _nested(value: Any, depth: int) -> Any:
    if depth == 1 and isinstance(value, Tensor):
        return [value]
    if depth == 2 and value and isinstance(value[0], Tensor):
        return [value]
    return value
