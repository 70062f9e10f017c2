"""Chains: each rank passes the data to the next in one fused step.

The engine pipelines slices, so a long vector keeps every link busy and crosses each once.
"""

from __future__ import annotations

from plait.algorithms import samples
from plait.algorithms.algorithm import ALONG_A_RING, Algorithm
from plait.schedule import Builder


def broadcast(p: Builder) -> None:
    following = _next_before(p, p.root)
    if p.rank == p.root:
        p.copy(p.input, p.output, to=following)
    else:
        p.recv(p.rank - 1, p.output, to=following)


def reduce(p: Builder) -> None:
    previous = _previous_since(p, p.root + 1)
    if p.rank == p.root:
        p.reduce(*previous, p.input, into=p.output)
    else:
        p.reduce(*previous, p.input, to=p.rank + 1)


def scan(p: Builder) -> None:
    p.reduce(*_previous_since(p, 0), p.input, into=p.output, to=_next_before(p, 0))


def _previous_since(p: Builder, head: int) -> list[int]:
    """The previous rank of a chain that starts at ``head``, if there is one."""
    return [] if p.rank == head % p.size else [p.rank - 1]


def _next_before(p: Builder, head: int) -> list[int]:
    """The next rank of a chain that starts at ``head``, if there is one."""
    return [] if (p.rank + 1) % p.size == head else [p.rank + 1]


ALGORITHMS = (
    Algorithm("reduce", "chain", reduce, sample=samples.line, traits=ALONG_A_RING),
    Algorithm("scan", "chain", scan, sample=samples.line),
    Algorithm("broadcast", "chain", broadcast, sample=samples.line, traits=ALONG_A_RING),
)
