"""Algorithms as data: write a schedule with `Builder`, and prove it with `verify`."""

from typing import TYPE_CHECKING

from plait.schedule.builder import Builder
from plait.schedule.custom import Custom
from plait.schedule.schedule import Schedule

if TYPE_CHECKING:
    from plait.schedule.verifier import Proof, verify

__all__ = ["Builder", "Custom", "Proof", "Schedule", "verify"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Built-in algorithms run without the verifier, so `import plait` does not pay for it.
        if name in ("Proof", "verify"):
            from plait.schedule import verifier

            return getattr(verifier, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
