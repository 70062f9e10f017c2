"""The optional dependencies."""

import importlib.util

from plait.errors import UsageError


def require_extra(feature: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f'{feature} needs {module}: pip install ".[{extra}]"')
