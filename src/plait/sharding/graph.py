"""A computation as the sharding solver sees it: operators, and the ways in which each can run."""

from __future__ import annotations

from typing import Any, NamedTuple

from plait.sharding.layout import Layout, Shape
from plait.sharding.placements import Partial, Replicate


class Need(NamedTuple):
    """The layout in which an option takes an input, and that in which it gives its gradient."""

    layout: Layout
    gradient: Layout | None = None
    """By default `gradient_of(layout)`."""


class Option(NamedTuple):
    """One way to run an operator: the layouts that it needs and gives, and what it costs."""

    name: str
    output: Layout
    needs: tuple[Need, ...] = ()
    """One for each of the operator's inputs."""
    flops: float = 0
    """One rank's floating-point operations, backward included."""
    traffic: float = 0
    """The bytes that one rank reads and writes, backward included."""
    memory: int = 0
    """Bytes that a rank holds for good, such as a parameter's."""


class Operator(NamedTuple):
    """A node of the graph, which gives one array."""

    name: str
    shape: Shape
    """Of its whole output."""
    dtype: Any
    options: tuple[Option, ...]
    """The ways in which it can run. The solver picks one."""
    inputs: tuple[str, ...] = ()
    """Earlier operators, one for each of an option's `needs`."""
    has_gradient: bool = False
    """Whether a backward pass also moves the gradient of its output."""


class Rates(NamedTuple):
    flops: float
    """A rank's floating-point operations a second."""
    traffic: float
    """The bytes that a rank reads and writes in a second."""
    move: float = 0
    """The seconds that the caller spends on each resharding, beside the call itself."""


def gradient_of(layout: Layout) -> Layout:
    """Each term of a sum has the sum's gradient."""
    placements = (Replicate() if isinstance(p, Partial) else p for p in layout.placements)
    return Layout(layout.mesh, placements, layout.ranks)
