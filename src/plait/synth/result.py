"""What synthesis returns."""

from __future__ import annotations

from fractions import Fraction
from typing import Literal, NamedTuple

from plait.cost.bounds import Bound
from plait.schedule import Schedule
from plait.synth.bounds import Bounds
from plait.synth.ranking import AS_GOOD, Rival

Status = Literal["found", "infeasible", "out of time"]


class Result(NamedTuple):
    """The outcome of a search."""

    status: Status
    schedule: Schedule | None
    """Verified, and if it has a timetable, link capacities included."""
    bounds: Bounds | None
    """With chunks counted for a block. None only if Ctrl-C came before they were known."""
    reason: str = ""
    """Why there is no schedule."""
    chunks: int = 0
    steps: int = 0
    rounds: int = 0
    is_optimal: bool = False
    """Proved, for what was left open. On a frontier: for the chunks that were tried."""
    was_interrupted: bool = False
    """Whether Ctrl-C ended the search."""
    rounds_per_chunk: Fraction = Fraction(0)
    """Of a block. Of pipelined trees, what the busiest link takes, which `rounds` rounds up."""
    seconds: float | None = None
    """Its price for `nbytes`. This and the next two are given if neither S nor R was."""
    bound: Bound | None = None
    """The seconds that no schedule can beat there, as `explain` gives them."""
    built_in: Rival | None = None
    """The name and the seconds of the quickest built-in algorithm there."""

    @property
    def built_in_is_as_good(self) -> bool:
        """Whether the schedule gains less than 2% on it."""
        return bool(self.built_in and self.built_in.seconds < (self.seconds or 0) * AS_GOOD)

    @property
    def gap(self) -> float:
        """How much longer than the bound it takes, as a share of that, where latency is nothing."""
        least = self.bounds.rounds_per_chunk if self.bounds else 0
        return max(float(self.rounds_per_chunk / least - 1), 0.0) if least else 0.0
