"""The optional dependencies."""

from plait.errors import UsageError


def how_to_install(module: str, extra: str) -> str:
    return f'pip install {module}, or in a clone of plait pip install ".[{extra}]"'


def require_extra(feature: str, module: str, extra: str) -> None:
    import importlib.util  # `import plait` loads this module, and must be quick

    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{feature} needs {module}: {how_to_install(module, extra)}")
