"""How a call can be split. A signature labels axes as `einsum` does.

Splitting a label shards every tensor that has it. An input that lacks it is needed whole, and an
output that lacks it is a sum of terms.
"""

from typing import NamedTuple

from plait.sharding.layout import Shape

Labels = tuple[str | None, ...]
"""One for each axis. None is an axis that must stay whole."""

COLUMN, ROW = "column", "row"


class Signature(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels
    """Of each output, if there are several."""
    depth: int = 0
    """The products that are summed for each element of the output."""
    is_view: bool = False
    shape: Shape | None = None
    """The output's, if the call names it."""
    form: str = ""
    """The function of `local_forms` that runs it on parts, unless its own does."""
    draws: bool = False
    """Whether it draws random numbers."""
