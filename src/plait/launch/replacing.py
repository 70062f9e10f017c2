"""Puts `plait.mpi` in the place of `mpi4py.MPI`.

The rest of mpi4py, such as `futures` and `util`, is Python above that module. It is kept if it is
installed.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).with_name("replacements")
_PACKAGE, _MODULE = "mpi4py", "mpi4py.MPI"
_INTERFACE_VERSION = "4.1.0"


def python_path() -> str:
    """A PYTHONPATH with which `import mpi4py` calls `replace_mpi4py`."""
    return os.pathsep.join(filter(None, [str(_FOLDER), os.environ.get("PYTHONPATH")]))


def replace_mpi4py() -> None:
    package = sys.modules.get(_PACKAGE)
    if package is None or not hasattr(package, "rc"):
        package = _load_package()
    # Under mpiexec, plait has found the other ranks through the real one.
    sys.modules.pop(_MODULE, None)
    vars(package).pop("MPI", None)
    sys.meta_path.insert(0, _Finder())


def _load_package() -> ModuleType:
    elsewhere = [entry for entry in sys.path if Path(entry).parts[-3:] != _FOLDER.parts[-3:]]
    spec = PathFinder.find_spec(_PACKAGE, elsewhere)
    if spec is None or spec.loader is None:
        spec = ModuleSpec(_PACKAGE, None, is_package=True)
    package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    if spec.origin is not None and spec.loader is not None:
        spec.loader.exec_module(package)
    else:
        vars(package).update(rc=_Options(), __version__=_INTERFACE_VERSION)
    return package


class _Options:
    """`mpi4py.rc`, where mpi4py is not installed."""

    initialize = True
    errors = "exception"

    def __call__(self, **options: object) -> None:
        vars(self).update(options)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _MODULE:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name in ("mpi4py.futures", "mpi4py.util") and not path:
            raise ModuleNotFoundError(
                f"{name} is mpi4py's own, and runs on plait: pip install mpi4py", name=name
            )
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[_MODULE] = importlib.import_module("plait.mpi")
