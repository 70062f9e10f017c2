"""What a user should know of a schedule from a file, beside its price."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from plait.cost import units
from plait.cost.candidate import BuiltIn
from plait.cost.model import Profile
from plait.cost.pricing import MAX_BYTES
from plait.schedule import Schedule


def notes_on(given: Schedule, profile: Profile, every: Sequence[Profile]) -> Iterator[str]:
    """`profile` is that of `given` as it would run, and `every` has the built-ins' too."""
    running = profile.candidate
    if isinstance(running, Schedule) and running.places:
        yield f"its ranks are mapped to {list(running.places)}, to suit the links"
    if (whole := given.timetable) and (useless := whole.sends - whole.pruned().sends):
        yield f"{useless} of its {whole.sends} sends serve no output"
    if given.byte_range:
        least, most = given.byte_range
        upper = f"to {units.size(most)}" if most < MAX_BYTES else "up"
        yield f"MSCCL would use its file from {units.size(least)} {upper}; plait goes by price"
        built_ins = [each for each in every if isinstance(each.candidate, BuiltIn)]
        for edge, side in ((least, "below"), (most, "above")):
            if 0 < edge < MAX_BYTES:
                at = np.array([edge / profile.blocks])
                own = float(profile.parts(at).sum())
                other, name = min((float(p.parts(at).sum()), p.candidate.name) for p in built_ins)
                yield (
                    f"that makes a cliff at {units.size(edge)}: it takes {units.duration(own)}, "
                    f"and {name} just {side} takes {units.duration(other)}"
                )
