"""What a schedule costs on a topology, which one to run, and why."""

from typing import TYPE_CHECKING

from plait.utils import lazy

if TYPE_CHECKING:
    from plait.cost.explanation import Explanation, explain
    from plait.cost.pricing import Price, price

__all__ = ["Explanation", "Price", "explain", "price"]


if not TYPE_CHECKING:  # `import plait` needs only the choice, and must be quick
    __getattr__ = lazy.loader(
        __name__,
        {
            "Explanation": "explanation",
            "explain": "explanation",
            "Price": "pricing",
            "price": "pricing",
        },
    )
