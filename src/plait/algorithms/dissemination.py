"""The dissemination barrier: each round doubles the number of ranks that a rank has heard from."""

from __future__ import annotations

from plait.algorithms.algorithm import Algorithm
from plait.schedule import Builder
from plait.schedule.agreement import distances


def barrier(p: Builder) -> None:
    for distance in distances(p.size):
        p.signal(p.rank + distance)
        p.wait(p.rank - distance)


ALGORITHMS = (Algorithm("barrier", "dissemination", barrier),)
