"""The program that a call runs: chosen or named, built on first use, and kept."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from plait import _engine, algorithms, logs
from plait.cost.tuning import ANY_SIZE, Shape, tune
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.steps import Buffer, Program


class Place(NamedTuple):
    """All that a rank's programs depend on."""

    rank: int
    shape: Shape
    slice_bytes: int


class Runnable(NamedTuple):
    program: _engine.Program
    name: str
    in_place: bool
    uneven: bool


def _lower(
    program: Program,
    collective: str,
    place: Place,
    bulk: bool,
    *,
    name: str,
    digest: int,
    width: int,
    rounds_once: bool,
    writes_once: bool,
) -> _engine.Program:
    tuning = tune(collective, name, place.shape, width, bulk=bulk)
    slice_bytes = min(tuning.slice_bytes, place.slice_bytes or tuning.slice_bytes)
    if width * slice_bytes > _engine.MAX_FRAME_BYTES:
        limit = _engine.MAX_FRAME_BYTES // slice_bytes
        raise UsageError(f"a step of {name!r} has {width} chunks, and the limit is {limit}")
    logs.debug("rank %d builds %s %r: %s", place.rank, collective, name, tuning)
    return _engine.Program(
        name=name,
        digest=digest,
        phases=[[program.unroll(lane) for lane in phase] for phase in program.phases],
        parts=program.chunks,
        scratch_chunks=program.lengths[Buffer.SCRATCH],
        slice_bytes=slice_bytes,
        # A peer may read a buffer at any time until the call ends, so nothing may overwrite it.
        lend_from_bytes=tuning.lend_from_bytes if writes_once else ANY_SIZE,
        cold_from_bytes=tuning.cold_from_bytes,
        rounds_once=rounds_once,
        lends_to_idle=tuning.lends_to_idle,
    )


@lru_cache(maxsize=4096)
def built_in(collective: str, name: str, root: int, place: Place, bulk: bool) -> Runnable:
    algorithm = algorithms.find(collective, name)
    program = _lower(
        algorithm.program(place.rank, place.shape.size, root),
        collective,
        place,
        bulk,
        name=name,
        digest=0,
        width=algorithm.width(place.shape.size),
        rounds_once=algorithm.rounds_once,
        writes_once=algorithm.writes_once,
    )
    return Runnable(program, name, in_place=True, uneven=algorithm.uneven)


_lowered: WeakKeyDictionary[Schedule, dict[tuple[Place, bool], Runnable]] = WeakKeyDictionary()


def from_schedule(
    schedule: Schedule, collective: str, root: int, place: Place, bulk: bool
) -> Runnable:
    if (schedule.collective, schedule.size) != (collective, place.shape.size):
        raise UsageError(f"{schedule!r} cannot run {collective} on {place.shape.size} ranks")
    if schedule.root != root:
        raise UsageError(f"{schedule!r} has root {schedule.root}, but the call has root {root}")
    known = _lowered.setdefault(schedule, {})
    if (place, bulk) not in known:
        proof = schedule.proof
        program = _lower(
            schedule.runnable(place.rank),
            collective,
            place,
            bulk,
            name=schedule.name,
            digest=schedule.digest,
            width=schedule.width,
            rounds_once=proof.rounds_once,
            writes_once=proof.writes_once,
        )
        # Uneven alltoall's counts are checked by one message between each pair of ranks.
        uneven = proof.uneven and collective != "alltoall"
        known[place, bulk] = Runnable(program, schedule.name, proof.in_place, uneven)
    return known[place, bulk]
