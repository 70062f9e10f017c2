"""What a schedule costs on a topology, which one to run, and why."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.cost.explanation import Explanation, explain
    from plait.cost.pricing import Price, price

__all__ = ["Explanation", "Price", "explain", "price"]


def __getattr__(name: str) -> Any:
    """`import plait` needs only the choice, and must be quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "pricing" if name.lower() == "price" else "explanation"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
