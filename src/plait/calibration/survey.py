"""The order of a calibration, and the topology that its measurements add up to."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plait.bench.trials import measure
from plait.calibration import memory, uncached, wires
from plait.calibration.fitting import Timing, fit
from plait.calibration.wiring import evened, wired
from plait.formats import topology_file
from plait.runtime.group import Group
from plait.runtime.nics import is_rdma
from plait.schedule.collectives import collective_named
from plait.topology import Link, Topology

Progress = Callable[[str, int, int], None]
"""It is told what was measured last, and how many measurements of how many are done."""

_SMALL_BYTES = 20
_HOST_SECONDS, _MAX_PASSES = 4.5, 7
_SECONDS_A_PROBE = 0.015


class _Probe(NamedTuple):
    """A call whose time gives a rate, once those of the probes before it are known."""

    rate: str
    collective: str
    algorithm: str
    shared: bool = False

    @property
    def sizes(self) -> Sequence[int]:
        """At the first size, even shared arrays are staged."""
        return memory.SIZES[1:] if self.shared else memory.SIZES

    def timed(self, group: Group, nbytes: int) -> Timing:
        return _timed(group, self.collective, nbytes, [self.algorithm], shared=self.shared)[0]


_SHARED_ARRAYS = (
    _Probe("shared_read_rate", "alltoall", "direct", shared=True),
    _Probe("shared_write_rate", "allreduce", "direct2", shared=True),
)


def calibrate(group: Group, progress: Progress | None = None) -> Topology:
    """Measure the cores and links of a group. All ranks call it, and get the same topology."""
    return _Survey(group, progress).run()


class _Survey:
    def __init__(self, group: Group, progress: Progress | None) -> None:
        self._group = group
        self._progress = progress
        job, members = group._job, group._members
        way = job.describe_network(members)
        name = f"calibrated, by {way}" if way else "calibrated"
        self._topology = job.assumed_topology(members).replace(name=name)
        self._is_rdma = is_rdma(job.peers[members[0]].nics[0].provider)
        hosts = self._topology.hosts
        self._leaders = [hosts.index(host) for host in range(self._topology.host_count)]
        fullest = max(range(len(self._leaders)), key=hosts.count)
        self._mates = [rank for rank, host in enumerate(hosts) if host == fullest]
        self._done = 0
        self._total = 2
        if len(self._mates) > 1:
            self._total += _MAX_PASSES
        if len(self._leaders) > 1:
            self._total += 3 + len(wires.matches(len(self._leaders)))

    def run(self) -> Topology:
        self._memory()
        self._within(self._mates, self._host)
        self._within(self._leaders, self._network)
        return self._topology

    def _tick(self, what: str) -> None:
        self._done += 1
        if self._progress:
            self._progress(what, self._done, self._total)

    def _adopt(self, rank: int) -> None:
        """All ranks take this one's topology, as the text of its file."""
        text = np.frombuffer(topology_file.encode(self._topology), "u1")
        length, self._done = self._group.broadcast(
            np.array([len(text), self._done]), root=rank
        ).tolist()
        text = self._group.broadcast(
            text if self._group.rank == rank else np.empty(length, "u1"), root=rank
        )
        self._topology = topology_file.decode(text.tobytes())

    def _within(self, ranks: list[int], survey: Callable[[Group], None]) -> None:
        if len(ranks) > 1:
            if self._group.rank in ranks:
                with self._group.subgroup(ranks) as subgroup:
                    survey(subgroup)
            self._adopt(ranks[0])

    def _set(self, **constants: object) -> Topology:
        return self._topology.replace(processor=self._topology.processor._replace(**constants))  # type: ignore[arg-type]

    def _memory(self) -> None:
        group, topology = self._group, self._topology
        with group.subgroup([group.rank]) as alone:
            if group.rank == 0:
                processor = memory.of_one_core(alone, topology.processor)
                if self._is_rdma:  # no socket copies the data
                    processor = processor._replace(tcp_rate=topology.processor.tcp_rate)
                self._topology = topology.replace(processor=processor)
            self._tick("one core")
            self._adopt(0)
            neighbours = [rank for rank, machine in enumerate(topology.machines) if machine == 0]
            neighbours = neighbours[: topology.cores[0]]
            if group.rank in neighbours and len(neighbours) > 1:
                with group.subgroup(neighbours) as together:
                    self._topology = self._set(memory_bus=memory.of_the_bus(alone, together))
        self._tick("memory bus")
        self._adopt(0)

    def _host(self, mates: Group) -> None:
        shared, platform = self._topology.shared_memory, mates._calls.platform
        overhead = "shm_overhead" if shared else "tcp_overhead"
        probes = [_Probe("shm_rate" if shared else "tcp_rate", "allgather", "direct")]
        if platform.shares_memory and platform.peer_memory:
            probes.append(_Probe("peer_read_rate", "allgather", "apart"))
        if platform.shares_memory:
            probes += _SHARED_ARRAYS

        # A hypervisor moves cores about, so each call is timed at several moments.
        passes, moves, cold, start = [], [], uncached.Probes(mates), time.monotonic()
        cold.timed()  # it plans them
        for _ in range(_MAX_PASSES):
            if mates.broadcast(np.array([time.monotonic() - start]))[0] < _HOST_SECONDS:
                long = [probe.timed(mates, n) for probe in probes for n in probe.sizes]
                # These are cut into chunks, and so need the engine's whole setup.
                cut = _timed(mates, "allreduce", _SMALL_BYTES * mates.size, ["direct2", "ring"])
                passes.append([*_small_calls(mates, _SECONDS_A_PROBE), *cut, *long])
                moves.append(cold.timed())
            self._tick("messages in a host")
        if mates.rank:
            return
        timings = [
            same[0]._replace(seconds=statistics.median(each.seconds for each in same))
            for same in zip(*passes, strict=True)
        ]

        def with_times(latency: float, each: float, switch: float, setup: float) -> Topology:
            constants = self._set(**{overhead: each}, context_switch=switch, setup=setup * shared)
            return constants.replace(local=Link(latency))

        processor = self._topology.processor
        guesses = (
            self._topology.local.latency,
            getattr(processor, overhead),
            processor.context_switch,
            processor.call,
        )
        count = sum(len(probe.sizes) for probe in probes)
        small, long = timings[:-count], timings[-count:]
        best = fit(lambda *values: with_times(*values).restricted(self._mates), guesses, small)
        self._topology = with_times(*best)
        for probe in probes:
            definition = collective_named(probe.collective)
            held = definition.blocks_held(mates.size) / (mates.size if definition.per_rank else 1)
            points = [
                (timing.nbytes * held, self._fit_rate(probe.rate, timing))
                for timing in long
                if timing[:2] == (probe.collective, probe.algorithm)
            ]
            self._topology = self._set(**{probe.rate: tuple(points)})
        self._fit_uncached(moves)

    def _fit_uncached(self, passes: list[list[uncached.Move]]) -> None:
        def build(memory: float, row_start: float, call: float) -> Topology:
            return self._set(uncached_memory=memory, row_start=row_start, uncached_call=call)

        moves = [
            same[0]._replace(seconds=statistics.median(each.seconds for each in same))
            for same in zip(*passes, strict=True)
        ]
        best = fit(lambda *v: build(*v).restricted(self._mates), [2e10, 2e10, 1e-4], moves)
        self._topology = build(*best)

    def _fit_rate(self, rate: str, timing: Timing) -> float:
        def build(value: float) -> Topology:
            # The time includes whatever the memory bus took.
            return self._set(**{rate: value}, memory_bus=math.inf).restricted(self._mates)

        return fit(build, [1e10], [timing])[0]

    def _network(self, hosts: Group) -> None:
        measured = wires.links(hosts, lambda: self._tick("links"))
        measured, usual = evened(measured)
        pairs = [(a, b) for a in range(hosts.size) for b in range(hosts.size) if a != b]
        speeds = {pair: measured.get(pair, usual).bandwidth for pair in pairs}
        limits = wires.limits(hosts, speeds, lambda: self._tick("what links share"))
        timings, contention = _small_calls(hosts), wires.contention(hosts, limits.card)
        if hosts.rank == 0:

            def build(latency: float, overhead: float, switch: float) -> Topology:
                constants = self._set(tcp_overhead=overhead, context_switch=switch)
                constants = constants.replace(card_contention=contention)
                return wired(constants, measured, usual, limits, latency)

            processor = self._topology.processor
            guesses = max(usual.latency / 2, 1e-6), processor.tcp_overhead, processor.context_switch
            best = fit(lambda *v: build(*v).restricted(self._leaders), guesses, timings)
            self._topology = build(*best)
        self._tick("small messages between hosts")


def _timed(
    group: Group,
    collective: str,
    nbytes: int,
    names: Sequence[str],
    seconds: float = _SECONDS_A_PROBE,
    *,
    shared: bool = False,
) -> list[Timing]:
    times = measure(group, collective, nbytes, names, seconds=seconds, shared=shared)
    return [
        Timing(collective, name, nbytes, t, shared) for name, t in zip(names, times, strict=True)
    ]


def _small_calls(group: Group, seconds: float = 0.1) -> list[Timing]:
    """One round of many messages, many rounds of one, and a chain with one rank at work."""
    blocks = _timed(
        group, "allgather", _SMALL_BYTES * group.size, ["direct", "ring", "bruck"], seconds
    )
    return blocks + _timed(group, "broadcast", _SMALL_BYTES, ["chain", "direct"], seconds)
