"""The built-in algorithms, by collective and name."""

import importlib

from plait.algorithms.algorithm import Algorithm
from plait.errors import UsageError
from plait.schedule.collectives import collective_named

__all__ = ["Algorithm", "find", "names"]

# Each module ends with its `ALGORITHMS`. Of two with one price, the earlier is chosen.
_FAMILIES = (
    "direct",
    "ring",
    "doubling",
    "halving",
    "tree",
    "chain",
    "double_tree",
    "bruck",
    "dissemination",
    "hierarchical",
    "multicast",
)
_BUILT_IN: tuple[Algorithm, ...] = tuple(
    algorithm
    for family in _FAMILIES
    for algorithm in importlib.import_module(f"{__name__}.{family}").ALGORITHMS
)


def names(collective: str, *, by_host: bool = False) -> tuple[str, ...]:
    """The names of a collective's flat built-ins, or of those that depend on the hosts."""
    collective_named(collective)
    return tuple(a.name for a in _BUILT_IN if (a.collective, a.by_host) == (collective, by_host))


def find(collective: str, name: str) -> Algorithm:
    """A built-in algorithm. Raises `UsageError`, with the valid names, if there is none."""
    for algorithm in _BUILT_IN:
        if (algorithm.collective, algorithm.name) == (collective, name):
            return algorithm
    valid = ", ".join(names(collective) + names(collective, by_host=True))
    raise UsageError(f"{collective} has no algorithm {name!r}; choose from {valid}")
