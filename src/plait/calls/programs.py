"""The program that a call runs: built on first use, and kept."""

from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from plait import _engine
from plait.algorithms import multicast
from plait.algorithms.algorithm import PLAIN, TO_ALL
from plait.cost.candidate import BuiltIn, Candidate, multicasts, pipeline_of, traits_of
from plait.cost.tuning import ANY_SIZE, GENERIC_CPU, Cpu, Platform, Tuning, tune, tune_multicast
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import Buffer, Program
from plait.utils import logs


class RankConfig(NamedTuple):
    """All that a rank's programs depend on."""

    rank: int
    platform: Platform
    slice_bytes: int
    cpu: Cpu = GENERIC_CPU


class ZeroCopy(NamedTuple):
    """Whether receivers may read what is sent in the sender's array; see `Proof`."""

    apart: bool
    in_place: bool


class Runnable(NamedTuple):
    program: _engine.Program
    name: str
    in_place: bool
    uneven: bool
    is_built_in: bool


def runnable(
    candidate: Candidate,
    collective: str,
    root: int,
    config: RankConfig,
    bulk: bool,
    fallback: Runnable | None = None,
) -> Runnable:
    """If multicast fails later, `fallback` runs, or without one the same steps over TCP."""
    if (candidate.collective, candidate.size) != (collective, config.platform.size):
        raise UsageError(f"{candidate!r} cannot run {collective} on {config.platform.size} ranks")
    if candidate.root != root:
        raise UsageError(f"{candidate!r} has root {candidate.root}, but the call has root {root}")
    if isinstance(candidate, BuiltIn) and multicasts(candidate):
        return _multicast(candidate, config, bulk, fallback)
    if isinstance(candidate, BuiltIn):
        return _built_in(candidate, config, bulk)
    known = _lowered.setdefault(candidate, {})
    if (config, bulk) not in known:
        proof = candidate.proof
        program = _lower(candidate, candidate.digest, config, bulk)
        # Uneven alltoall's counts are checked by one message between each pair of ranks.
        uneven = proof.uneven and collective != "alltoall"
        known[config, bulk] = Runnable(program, candidate.name, proof.in_place, uneven, False)
    return known[config, bulk]


_lowered: WeakKeyDictionary[Schedule, dict[tuple[RankConfig, bool], Runnable]] = WeakKeyDictionary()


@lru_cache(maxsize=4096)
def _built_in(candidate: BuiltIn, config: RankConfig, bulk: bool) -> Runnable:
    # The ranks agreed on the topology, and so on a laid ring's order.
    program = _lower(candidate, 0, config, bulk)
    return Runnable(program, candidate.name, True, candidate.algorithm.uneven, True)


@lru_cache(maxsize=256)
def _multicast(
    candidate: BuiltIn, config: RankConfig, bulk: bool, fallback: Runnable | None
) -> Runnable:
    if (terms := config.platform.multicast) is None:
        raise UsageError("the algorithm 'multicast' needs PLAIT_MULTICAST=auto or require")
    over_tcp = _built_in(candidate._replace(hosts=terms.hosts), config, bulk)
    if not terms.window:
        return over_tcp
    _, window = tune_multicast(candidate.collective, config.platform)
    # Arguments are checked against the chosen program, so the fallback must accept the same calls.
    if not (fallback and fallback.is_built_in and fallback.uneven >= over_tcp.uneven):
        fallback = over_tcp
    program = over_tcp.program.with_multicast(multicast.CHANNEL, window, fallback.program)
    return over_tcp._replace(program=program)


@lru_cache(maxsize=256)
def adasum(op: str, hosts: tuple[int, ...], config: RankConfig, bulk: bool) -> Runnable:
    from plait.algorithms import adasum  # few jobs need it

    operator = adasum.definition(op, hosts)
    width = adasum.count_chunks(operator)
    tuning = tune(op, PLAIN, config.platform, width, bulk=bulk)
    tuning = tuning._replace(zero_copy_from_bytes=ANY_SIZE)  # it would be copied twice anyway
    program = adasum.program(operator, config.rank)
    zero_copy = ZeroCopy(adasum.ZERO_COPY, adasum.ZERO_COPY_IN_PLACE)
    lowered = _to_engine("vhdd", 0, program, width, tuning, config, zero_copy, keeps_scratch=True)
    return Runnable(lowered, "vhdd", True, False, True)


def resharding(
    program: Program, method: str, config: RankConfig, divisor: int, *, zero_copy: bool
) -> _engine.Program:
    """An average divides by `divisor`, or if that is 0 by its number of terms."""
    # Ranks have boxes of different sizes, so no size can guide the tuning.
    traits = TO_ALL if method == "direct" else PLAIN
    tuning = tune("reshard", traits, config.platform, 1, bulk=True, cpu=config.cpu)
    apart = ZeroCopy(zero_copy, zero_copy)  # its input and output never overlap
    return _to_engine(
        method, 0, program, 1, tuning, config, apart, rounds_once=True, divisor=divisor
    )


def _lower(candidate: Candidate, digest: int, config: RankConfig, bulk: bool) -> _engine.Program:
    name, width = candidate.name, candidate.width
    facts = candidate.algorithm if isinstance(candidate, BuiltIn) else candidate.proof
    tuning = tune(
        candidate.collective,
        traits_of(candidate),
        config.platform,
        width,
        bulk=bulk,
        cpu=config.cpu,
        pipeline=pipeline_of(candidate),
    )
    if not facts.writes_once:
        # An ordinary array is read by a copy of the kernel's, so reducing from it saves nothing.
        tuning = tuning._replace(zero_copy_from_bytes=ANY_SIZE)
    logs.debug("rank %d builds %s %r: %s", config.rank, candidate.collective, name, tuning)
    program = candidate.runnable(config.rank)
    # A program with no form in place is never given buffers that overlap.
    if isinstance(candidate, BuiltIn):
        runs_in_place = COLLECTIVES[candidate.collective].has_in_place_form
    else:
        runs_in_place = candidate.proof.in_place
    zero_copy = ZeroCopy(facts.zero_copy, facts.zero_copy_in_place or not runs_in_place)
    return _to_engine(
        name, digest, program, width, tuning, config, zero_copy, rounds_once=facts.rounds_once
    )


def _to_engine(
    name: str,
    digest: int,
    program: Program,
    width: int,
    tuning: Tuning,
    config: RankConfig,
    zero_copy: ZeroCopy,
    *,
    rounds_once: bool = False,
    keeps_scratch: bool = False,
    divisor: int = 0,
) -> _engine.Program:
    slice_bytes = min(tuning.slice_bytes, config.slice_bytes or tuning.slice_bytes)
    if width * slice_bytes > _engine.MAX_FRAME_BYTES:
        limit = _engine.MAX_FRAME_BYTES // slice_bytes
        raise UsageError(f"a step of {name!r} has {width} chunks, and the limit is {limit}")
    return _engine.Program(
        name=name,
        digest=digest,
        phases=[[program.unroll(lane) for lane in phase] for phase in program.phases],
        parts=program.chunks,
        scratch_chunks=program.lengths[Buffer.SCRATCH],
        slice_bytes=slice_bytes,
        zero_copy_from_bytes=tuning.zero_copy_from_bytes,
        shared_from_bytes=tuning.shared_from_bytes,
        uncached_from_bytes=tuning.non_temporal_from_bytes,
        rounds_once=rounds_once,
        keeps_scratch=keeps_scratch,
        divisor=divisor,
        zero_copy=zero_copy.apart,
        zero_copy_in_place=zero_copy.in_place,
        window=tuning.window,
    )
