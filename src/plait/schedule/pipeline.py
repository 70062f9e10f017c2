"""Lanes that run ahead: each goes through the slices at its own pace, within a window.

The verifier proves one slice. That covers every way in which slices can overlap, if nothing passes
from one slice to another, which `runs_ahead` asks and the proof of no unwritten reads completes:

- No hazard. Two slices touch different bytes of the input and of the output, in place too, and each
  slice of the window has scratch of its own, which no peer reads in place. So two accesses to one
  byte belong to one slice, and the proofs of no race and of zero-copy order them.
- No deadlock. Take the oldest slice that any rank has not finished. It is in every window. Its
  steps wait for each other, in no cycle, and for room on a channel, which one lane fills and one
  empties in the order of the slices. Later frames of other lanes may lie before its own on a link,
  but they are within the sender's window, so within the receiver's, which sets them aside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.schedule.collectives import Collective
from plait.schedule.steps import Lane, Program, Repeat


class Pipeline(NamedTuple):
    """What the length of the window depends on."""

    span: float
    """The slices that fit the longest chain of messages, if every pair of ranks is kept busy. So a
    message counts as its share of what its sender gives its receiver in a slice."""
    held: int
    """The most chunks that a rank may hold for a slice: its scratch and what it receives."""


def runs_ahead(programs: Sequence[Program], collective: Collective) -> bool:
    return not collective.in_lockstep and has_lanes(programs)


def has_lanes(programs: Sequence[Program]) -> bool:
    """Whether any rank moves data in several lanes at once."""
    return any(
        sum(map(_moves_data, phase)) > 1
        for program in programs
        for phase in program.phases
        if len(phase) > 1
    )


def _moves_data(lane: Lane) -> bool:
    return any(
        step.like for item in lane for step in (item.steps if isinstance(item, Repeat) else (item,))
    )
