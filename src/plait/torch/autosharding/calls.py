"""A call of one of torch's functions, as `__torch_function__` sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return name_of(self.function)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def describe(self, tensor_key: Callable[[Tensor], Hashable]) -> tuple[list[Tensor], Hashable]:
        """Its tensors in order, and a key that is equal for calls that differ only in values."""
        tensors: list[Tensor] = []

        def key_of(value: Any) -> Any:
            kind = type(value)
            if kind is int or value is None:
                return value
            if isinstance(value, Tensor):
                tensors.append(value)
                return tensor_key(value)
            if isinstance(value, (list, tuple)):
                return kind, *[key_of(each) for each in value]
            if kind is slice:
                return kind, value.start, value.stop, value.step
            return kind, value if isinstance(value, Hashable) else None

        keys = [key_of(each) for each in (*self.args, *self.kwargs.values())]
        return tensors, (self.function, *keys, *self.kwargs)

    def with_tensors(self, tensors: Iterable[Any]) -> Call:
        """The same call of others, which are in the order of `describe`."""
        rest = iter(tensors)
        args = tuple([_replace(each, rest) for each in self.args])
        kwargs = {name: _replace(each, rest) for name, each in self.kwargs.items()}
        return Call(self.function, args, kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def changed(self, tensors: list[Tensor]) -> list[int]:
        """The positions among `tensors` of those that it writes to."""
        name, kwargs = self.name, self.kwargs
        targets: Any = kwargs.get("out")
        if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
            targets = self.args[1]
        elif kwargs.get("inplace") or name in _IN_PLACE_OPERATORS or _ends_in_place(name):
            targets = self.args[0] if self.args else tensors[0]
        written = targets if isinstance(targets, (list, tuple)) else [targets]
        ids = [id(each) for each in tensors]
        return [ids.index(id(each)) for each in written if id(each) in ids]


def _ends_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _replace(value: Any, rest: Iterator[Any]) -> Any:
    if isinstance(value, Tensor):
        return next(rest)
    if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
        items = [_replace(each, rest) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def name_of(function: Callable[..., Any]) -> str:
    """Such as "linear". Other libraries' functions, and `torch.ops`, keep their module's name."""
    module: str = getattr(function, "__module__", None) or "torch"
    name: str = getattr(function, "__name__", repr(function))
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
    return name if is_torchs else f"{module}.{name.removesuffix('.default')}"
