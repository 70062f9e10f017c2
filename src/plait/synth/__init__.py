"""Finds schedules for a topology. It needs the extra `solve`."""

from plait.utils.extras import require_extra

require_extra("synthesis", "ortools", "solve")

from plait.synth.bounds import Bounds  # noqa: E402
from plait.synth.requests import pareto, synthesize  # noqa: E402
from plait.synth.result import Result  # noqa: E402

__all__ = ["Bounds", "Result", "pareto", "synthesize"]
