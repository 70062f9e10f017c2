"""The time that programs take, from their loads and a topology's constants.

The first slice takes the sum of its rounds. A round takes its latency, the longer of its busiest
wire and its cores' moving of messages, and their copies and reductions. Each further slice takes
what cannot be pipelined: the rounds that recur, or the busiest wire or core if that is longer.
Where lanes run ahead, a window of slices also takes at least as long as the first does.

On shared arrays, allreduce, reduce, scan and broadcast are taken to be in place. Staging to a peer
that sends nothing back, as in a broadcast, is slower than its price, most of all between dies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.cost import loads
from plait.cost.candidate import BuiltIn, Candidate, multicasts, pipeline_of, traits_of
from plait.cost.loads import Phase, Stage
from plait.cost.rates import Vector, seconds_a_byte
from plait.cost.tuning import ANY_SIZE, BULK_FROM_BYTES, Platform, Tuning, tune
from plait.cost.wiring import Load, Wire
from plait.cost.work import NONE, Work
from plait.errors import UsageError
from plait.schedule.pipeline import has_lanes
from plait.schedule.steps import Buffer
from plait.topology import Topology

PARTS = ("latency", "wire", "copy", "reduce")

# A message's headers on the wire: plait's own, and those of TCP, IP and Ethernet.
_FRAMING_BYTES = 64 + 66
# Up to these sizes, on regular and on other topologies, every rank's program is priced.
_ALL_RANKS_UP_TO = {True: 8, False: 64}
# As in native/transport/shm/layout.hpp and split_copy.cpp.
_CELL_BYTES = 1088
_SPLIT_FROM_BYTES = 24 << 10

Parts = np.ndarray[Any, np.dtype[np.float64]]
"""A row for each of `PARTS`, and a column for each size."""


class Profile:
    """A candidate's loads on a topology, from which its price at any size follows.

    With `shared`, all ranks' arrays are shared ones.
    """

    def __init__(
        self,
        candidate: Candidate,
        topology: Topology,
        platform: Platform | None = None,
        *,
        all_ranks: bool = False,
        shared: bool = False,
    ) -> None:
        size, collective = topology.size, candidate.definition
        if candidate.size != size:
            raise UsageError(f"{candidate!r} cannot run on {topology!r}")
        self.candidate = candidate
        self.topology = topology
        self.blocks = size if collective.per_rank else 1
        """In the whole vector."""
        self._platform = platform or Platform.of(topology)
        self._pipeline = pipeline_of(candidate)
        zero_copy = shared and topology.shared_memory and _allows_zero_copy(candidate)
        self._staged = (
            Profile(candidate, topology, platform, all_ranks=all_ranks) if zero_copy else None
        )
        """What runs where messages are short."""
        is_small = size <= _ALL_RANKS_UP_TO[topology.is_regular]
        if not isinstance(candidate, BuiltIn) and has_lanes(candidate.programs):
            from plait.cost import overlap  # built-in algorithms run without it

            programs = [candidate.runnable(rank) for rank in range(size)]
            self.phases = overlap.phases_of(programs, topology, collective, zero_copy=zero_copy)
        elif all_ranks or is_small or not isinstance(candidate, BuiltIn):
            programs = [candidate.runnable(rank) for rank in range(size)]
            self.phases = loads.phases_of(
                programs, topology, collective, multicasts(candidate), zero_copy=zero_copy
            )
        else:
            even = (topology.restricted(candidate.order) if candidate.order else topology).evened()
            sample = candidate.algorithm.sampled(even.hosts)
            bare = sample.stretch > 1  # the agreement is over long before such a chain
            programs = [
                candidate.algorithm.program(rank, size, hosts=even.hosts, bare=bare)
                for rank in sample.ranks
            ]
            self.phases = loads.phases_of(
                programs, even, collective, multicasts(candidate), sample, zero_copy=zero_copy
            )
            everyone = map(candidate.runnable, range(size))
            self.phases = loads.with_true_wires(self.phases, everyone, topology, collective)
        if self._pipeline and isinstance(candidate, BuiltIn):
            self.phases = list(map(_without_cycles, self.phases))
        self.chunks = programs[0].chunks
        """In a block."""
        self._is_simple = candidate.width == 1 and all(
            len(each.phases) == each.chunks == 1 and not each.lengths[Buffer.SCRATCH]
            for each in programs
        )

    def parts(self, block_bytes: Vector, *, strided: bool = False, fresh: bool = False) -> Parts:
        # Strided arrays have no rows that a peer could read.
        if self._staged is None or strided:
            return (self._staged or self)._parts(block_bytes, strided, fresh)
        longest = self.candidate.width / self.chunks  # its longest message, in blocks
        least = self._tuning(bulk=False).shared_from_bytes / longest
        staged = self._staged._parts(np.minimum(block_bytes, least), strided, fresh)
        zero_copy = _longer(self._parts(block_bytes, strided, fresh), staged)
        return np.where(block_bytes >= least, zero_copy, staged)

    def _parts(self, block_bytes: Vector, strided: bool, fresh: bool) -> Parts:
        # Longer slices begin at one size, and must not make a longer call cheaper.
        sizes = np.append(block_bytes, BULK_FROM_BYTES - 1)
        if self.candidate.collective == "barrier":
            sizes *= 0
        rates = _Rates(self, sizes, strided, fresh)
        total = sum((rates.phase(phase) for phase in self.phases), np.zeros((4, len(sizes))))
        total[0] += self.topology.processor.call
        total[0] += self.topology.processor.uncached_call * self.candidate.definition.is_uncached
        if self._platform.shares_memory and self.topology.size > 1:
            is_inline = self._is_simple & (sizes <= _CELL_BYTES)
            total[0] += self.topology.processor.setup * ~is_inline
        total[0] += self.topology.local.latency * sum(each.has_zero_copy for each in self.phases)
        floor = total[:, -1:] * (sizes >= BULK_FROM_BYTES)
        return _longer(total[:, :-1], floor[:, :-1])

    def timeline(self, block_bytes: float) -> list[tuple[Stage, Parts]]:
        """Each round of the first slice, with its parts."""
        rates = _Rates(self, np.array([block_bytes], float), False, False)
        stages = (stage for phase in self.phases for stage in phase.stages)
        return [(stage, rates.stages([stage])[:, 0]) for stage in stages]

    def _tuning(self, *, bulk: bool) -> Tuning:
        each, platform = self.candidate, self._platform
        return tune(
            each.collective,
            traits_of(each),
            platform,
            each.width,
            bulk=bulk,
            pipeline=self._pipeline,
        )

    def tuned(self, block_bytes: Vector) -> tuple[Vector, Vector, Vector]:
        """The length of a slice, whether peers read it in place, and the window if it may bind."""
        each = self.candidate
        may_zero_copy = (each.algorithm if isinstance(each, BuiltIn) else each.proof).writes_once
        may_zero_copy = may_zero_copy and self._platform.peer_memory
        slices, zero_copy, windows = [], [], []
        for bulk in (True, False):
            tuning = self._tuning(bulk=bulk)
            windows.append(tuning.window if self._pipeline else np.inf)
            slices.append(tuning.slice_bytes)
            zero_copy.append(may_zero_copy and tuning.zero_copy_from_bytes < ANY_SIZE)
        bulky = block_bytes >= BULK_FROM_BYTES
        return np.where(bulky, *slices), np.where(bulky, *zero_copy), np.where(bulky, *windows)

    @property
    def rounds(self) -> int:
        stages = (stage for phase in self.phases for stage in phase.stages)
        return round(sum(s.times for s in stages if s.work.shm_messages or s.work.tcp_messages))

    def wires(self) -> dict[Wire, Load]:
        """What each wire carries in all, busiest first."""
        totals: dict[Wire, Load] = {}
        for wire, load in (item for phase in self.phases for item in phase.wires.items()):
            totals[wire] = Load(*map(sum, zip(load, totals.get(wire, (0, 0)), strict=True)))
        return dict(sorted(totals.items(), key=lambda item: -item[1].chunks / item[0].bandwidth))

    def busiest_core(self) -> tuple[str, Work]:
        totals: dict[str, Work] = defaultdict(Work)
        for own, name in (item for phase in self.phases for item in phase.cores.items()):
            totals[name] = totals[name].plus(own)
        return max(totals.items(), key=lambda item: item[1].passed, default=("a core", NONE))


def _allows_zero_copy(candidate: Candidate) -> bool:
    facts = candidate.algorithm if isinstance(candidate, BuiltIn) else candidate.proof
    in_place = isinstance(candidate, BuiltIn) or candidate.proof.in_place
    in_place = in_place and loads.is_priced_in_place(candidate.definition)
    return facts.zero_copy_in_place if in_place else facts.zero_copy


def _without_cycles(phase: Phase) -> Phase:
    """Of a built-in that runs ahead: the tests check that none of its lanes waits for itself."""
    return phase._replace(stages=[stage._replace(recurs=False) for stage in phase.stages])


def _longer(first: Parts, second: Parts) -> Parts:
    longer: Parts = np.where(first.sum(0) >= second.sum(0), first, second)
    return longer


def _heaviest(wires: Mapping[Wire, Load]) -> frozenset[tuple[float, ...]]:
    return frozenset((wire.bandwidth, wire.burst, *load) for wire, load in wires.items())


class _Rates:
    """Turns counts of chunks and messages into seconds, for one slice at each size."""

    def __init__(self, profile: Profile, block_bytes: Vector, strided: bool, fresh: bool) -> None:
        self._processor = processor = profile.topology.processor
        self._chunk = block_bytes / profile.chunks
        most, zero_copy, self._window = profile.tuned(block_bytes)
        self._slice = np.minimum(self._chunk, most)
        self._slices = np.maximum(self._chunk / most, 1)
        self._zero = np.zeros(len(block_bytes))
        definition = profile.candidate.definition
        # The way to and from uncached arrays is priced apart, so all else is as fast as in a cache.
        held = (
            block_bytes
            * definition.blocks_held(profile.topology.size)
            * (not definition.is_uncached)
        )

        def cost(name: str) -> Vector:
            return seconds_a_byte(getattr(processor, name), held) * self._slice

        shm = cost("shm_rate")
        self._staged = np.where(zero_copy, 0, shm)
        self._fetched = np.where(zero_copy, cost("peer_read_rate"), shm)
        self._streamed, self._copied = cost("tcp_rate"), cost("copy")
        self._reduced, self._bus = cost("reduce"), cost("memory_bus")
        self._pulled, self._reclaimed = cost("shared_read_rate"), cost("shared_write_rate")
        unsplit = _SPLIT_FROM_BYTES / np.maximum(self._slice, _SPLIT_FROM_BYTES)
        self._split = self._pulled * np.maximum(unsplit, 1 / 2)
        self._reduced_there = np.maximum(self._pulled - self._reduced, 0)
        self._strided = cost("strided_copy")
        self._read = self._strided if strided else self._zero
        self._row_start = self._zero
        if definition.is_uncached:
            self._read, self._row_start = self._read + cost("uncached_memory"), cost("row_start")
        self._written = self._read + (cost("fresh_memory") if fresh else 0)

    def phase(self, phase: Phase) -> Parts:
        total: Parts = self.stages(phase.stages)
        recurring = [stage for stage in phase.stages if stage.recurs]
        period = total if len(recurring) == len(phase.stages) else self.stages(recurring)
        transit = total.copy()
        transit[0] -= sum((each.latency - each.data_latency) * each.times for each in phase.stages)
        period = _longer(period, np.maximum(transit, 0) / self._window)
        for own in phase.cores:
            parts = self._apart_from_moving(own)
            parts[2] += self._moving(own)
            period = _longer(period, parts)
        # A shaper's burst helps a round, but not the stream of slices and calls.
        wire = self._wire(_heaviest(phase.wires), bursts=False)
        period = _longer(period, np.array([self._zero, wire, self._zero, self._zero]))
        total += period * (self._slices - 1)
        total[1] += np.maximum(wire * self._slices - total.sum(0), 0)
        return total

    def stages(self, stages: list[Stage]) -> Parts:
        work, latency = NONE, 0.0
        alike: dict[tuple[frozenset[tuple[float, ...]], Work, float], float] = defaultdict(float)
        for stage in stages:
            work = work.plus(stage.work.times(stage.times))
            latency += stage.latency * stage.times
            alike[_heaviest(stage.wires), stage.work, stage.bus] += stage.times
        total = self._apart_from_moving(work)
        total[0] += latency
        for (wires, own, bus), times in alike.items():
            wire = self._wire(wires, bursts=True) * times
            moving = self._moving(own)
            crossing = bus * self._bus - own.copied * self._copied - own.reduced * self._reduced
            moving = np.maximum(moving, crossing) * times
            total[1] += wire * (wire > moving)
            total[2] += moving * (wire <= moving)
        return total

    def _wire(self, wires: frozenset[tuple[float, ...]], *, bursts: bool) -> Vector:
        longest = self._zero
        for bandwidth, burst, messages, chunks in wires:
            fixed = messages * _FRAMING_BYTES - (burst if bursts else 0)
            longest = np.maximum(longest, (chunks * self._slice + fixed) / bandwidth)
        return longest

    def _moving(self, own: Work) -> Vector:
        """What a core does while the wire is busy too."""
        moving = (
            own.staged * self._staged + own.fetched * self._fetched + own.streamed * self._streamed
        )
        if own.pulled or own.split or own.reclaimed:
            moving += own.pulled * self._pulled + own.split * self._split
            moving += own.reclaimed * self._reclaimed
        return moving

    def _apart_from_moving(self, own: Work) -> Parts:
        processor = self._processor
        parts = np.zeros((4, len(self._zero)))
        parts[0] = (
            own.shm_messages * processor.shm_overhead
            + own.tcp_messages * processor.tcp_overhead
            + own.switches * processor.context_switch
        )
        parts[2] = own.copied * self._copied + own.read * self._read + own.written * self._written
        if own.strided:
            parts[2] += own.strided * self._strided + own.row_starts * self._row_start
        parts[3] = own.reduced * self._reduced
        if own.reduced_there:
            parts[3] += own.reduced_there * self._reduced_there
        return parts
