"""Pickling for the private pipes between `spawn` and the processes that it starts."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from plait.errors import Error


def _importable(module: ModuleType) -> bool:
    """Whether a new interpreter with this `sys.path` would find the module under its name."""
    if (loaded := getattr(module, "__spec__", None)) is None:
        return False
    parts, path = loaded.name.split("."), None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        specs = (f.find_spec(name, path) for f in sys.meta_path if hasattr(f, "find_spec"))
        if (found := next(filter(None, specs), None)) is None:
            return False
        path = getattr(sys.modules.get(name), "__path__", found.submodule_search_locations)
    return found is not None and found.origin == loaded.origin


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value whatever comes from a source file that the other side cannot import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self.by_value: list[ModuleType] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, ModuleType):
            self._consider(value.__name__)
        elif isinstance(value, FunctionType | type):
            self._consider(value.__module__)
        return super().reducer_override(value)

    def _consider(self, name: str) -> None:
        if name in self._seen or (module := sys.modules.get(name)) is None:
            return
        self._seen.add(name)
        is_source = str(getattr(module, "__file__", "")).endswith(".py")
        if is_source and module.__name__ == name and not _importable(module):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)


def dumps(value: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> object:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class _WithoutInit:
    """Pickles as an exception, bypassing an `__init__` that does not take its own `args`."""

    def __init__(self, kind: type, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = kind, args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def portable(error: BaseException) -> object:
    """Return the closest thing to `error` that arrives as an exception with the same message."""
    for candidate in (
        error,
        _WithoutInit(type(error), error.args, vars(error)),
        _WithoutInit(type(error), error.args, {}),
        _WithoutInit(type(error), (str(error),), {}),
    ):
        with contextlib.suppress(Exception):
            if str(pickle.loads(dumps(candidate))) == str(error):
                return candidate
    return Error("".join(traceback.format_exception_only(error)).strip())
