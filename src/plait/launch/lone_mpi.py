"""Keeps a program from taking mpi4py's world of one for the whole job.

Under a launcher that MPI does not know, such as `plait run`, each process is a world of its own,
and every call on `COMM_WORLD` succeeds with the wrong result. Merely loading mpi4py is harmless,
and libraries do so to see whether they run under mpiexec. So it is the use that is refused. Asking
its size only warns, for the same reason.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from typing import TYPE_CHECKING, Any

from plait.errors import UsageError
from plait.utils import logs

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_MODULE = "mpi4py.MPI"
_FAULT = (
    "this job has several ranks, but mpi4py's COMM_WORLD holds only this process, because MPI did "
    "not start it. To use both libraries, start the program with mpiexec. To run mpi4py's calls "
    "on plait, use `plait run --replace mpi4py`. If a world of one is meant, "
    "set MPI.COMM_WORLD = MPI.COMM_SELF"
)


def guard() -> None:
    """Watch over mpi4py, whether it is loaded already or only later."""
    if (mpi := sys.modules.get(_MODULE)) is None:
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
    elif not _is_mpi4py(mpi):
        return
    elif _is_alone(mpi):
        if holders := _holders(mpi.COMM_WORLD):
            raise UsageError(f"init: {_FAULT} (the variable {holders[0][1]!r} holds COMM_WORLD)")
        _warn()  # it may have been used already
        _replace_world(mpi)
    else:
        _guard_once_started(mpi)


def _is_mpi4py(module: ModuleType) -> bool:
    """False for plait.mpi in its place, and for the empty module that is there while it loads."""
    return module.__name__ == _MODULE and hasattr(module, "__file__")


def _is_alone(mpi: Any) -> bool:
    """False once it is guarded, or if the program has put COMM_SELF in its place."""
    world = mpi.COMM_WORLD
    is_original = type(world) is mpi.Intracomm and world is not mpi.COMM_SELF
    return is_original and mpi.Is_initialized() and not mpi.Is_finalized() and world.size == 1


def _guard_once_started(mpi: Any) -> None:
    def guarding(start: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(start)
        def start_and_guard(*arguments: object, **options: object) -> object:
            result = start(*arguments, **options)
            if _is_alone(mpi):
                _warn()  # a local variable may hold the world, and cannot be changed
                _replace_world(mpi)
            return result

        return start_and_guard

    if _is_alone(mpi):
        _replace_world(mpi)
    elif not mpi.Is_initialized() and not hasattr(mpi.Init, "__wrapped__"):
        for name in ("Init", "Init_thread"):
            _replace(mpi, name, guarding(getattr(mpi, name)))


def _holders(held: object) -> list[tuple[dict[str, Any], str]]:
    """The variables outside mpi4py that hold it: globals, attributes, and our callers' locals."""
    import traceback  # it is slow to import

    scopes = [f.f_locals for f, _ in traceback.walk_stack(None) if f.f_globals is not globals()]
    for owner in gc.get_referrers(held):
        with contextlib.suppress(TypeError):  # it has no variables
            scopes.append(owner if isinstance(owner, dict) else vars(owner))
    return [
        (scope, name)
        for scope in scopes
        if isinstance(scope, dict) and not str(scope.get("__name__")).startswith("mpi4py.")
        for name, value in list(scope.items())
        if value is held
    ]


def _replace(mpi: Any, name: str, new: object) -> None:
    for scope, variable in _holders(getattr(mpi, name)):
        scope[variable] = new
    setattr(mpi, name, new)


@functools.cache
def _warn() -> None:
    logs.warn(_FAULT)


def _replace_world(mpi: Any) -> None:
    def get_attribute(self: object, name: str) -> Any:
        if name in ("size", "Get_size"):  # which is how a library looks for mpiexec
            _warn()
        elif not name.startswith("_") and name != "Abort":
            raise UsageError(f"COMM_WORLD.{name}: {_FAULT}")
        return object.__getattribute__(self, name)

    guarded = type("World", (mpi.Intracomm,), {"__getattribute__": get_attribute})
    _replace(mpi, "COMM_WORLD", guarded(mpi.COMM_WORLD))


class _Finder:
    """Lets the other finders load mpi4py, and then guards its world."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_guard(module: ModuleType) -> None:
                load(module)
                if _is_mpi4py(module):
                    _guard_once_started(module)

            loader.exec_module = load_and_guard
        return spec
