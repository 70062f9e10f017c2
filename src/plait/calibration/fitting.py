"""Constants that no probe shows alone: those with which the model gives the times measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from plait.cost.candidates import named
from plait.cost.model import Profile
from plait.topology import Topology

# A weak pull towards the usual values settles what the measurements leave open.
_PULL = 0.01


class Measurement(Protocol):
    def error_on(self, topology: Topology) -> float:
        """The logarithm of its price over its time."""


class Timing(NamedTuple):
    collective: str
    algorithm: str
    nbytes: int
    seconds: float
    shared: bool = False

    def error_on(self, topology: Topology) -> float:
        candidate = named(self.algorithm, self.collective, topology)
        profile = Profile(candidate, topology, shared=self.shared)
        predicted = profile.parts(np.array([self.nbytes / profile.blocks])).sum()
        return math.log(predicted / self.seconds)


def fit(
    build: Callable[..., Topology], guesses: Sequence[float], timings: Sequence[Measurement]
) -> list[float]:
    """The arguments of `build` that fit best, by Gauss-Newton steps on logarithms."""
    prior = np.log(guesses)

    def errors(at: np.ndarray[tuple[int], np.dtype[np.float64]]) -> list[float]:
        topology = build(*np.exp(at).tolist())
        return [*(timing.error_on(topology) for timing in timings), *(_PULL * (at - prior))]

    at, delta = prior, 0.05
    best = math.inf, prior
    for _ in range(7):
        here = np.array(errors(at))
        best = min(best, (float(here @ here), at), key=lambda pair: pair[0])
        slopes = [(errors(at + delta * unit) - here) / delta for unit in np.eye(len(at))]
        step = np.linalg.lstsq(np.transpose(slopes), -here)[0]
        if abs(step).max() < 0.01:
            break
        at = at + np.clip(step, -1, 1)
    values: list[float] = np.exp(best[1]).tolist()
    return values
