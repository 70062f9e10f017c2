"""The order of a calibration, and the topology that its measurements add up to."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from plait.bench.trials import measure
from plait.calibration import memory, wires
from plait.calibration.fitting import Timing, fit
from plait.calibration.wiring import evened, wired
from plait.formats import topology_file
from plait.runtime.group import Group
from plait.topology import Link, Topology

Progress = Callable[[str, int, int], None]
"""It is told what was measured last, and how many measurements of how many are done."""

_SMALL_BYTES = 20
_HOST_SECONDS, _MAX_PASSES = 3.5, 6


def calibrate(group: Group, progress: Progress | None = None) -> Topology:
    """Measure the cores and links of a group. All ranks call it, and get the same topology."""
    return _Survey(group, progress).run()


class _Survey:
    def __init__(self, group: Group, progress: Progress | None) -> None:
        self._group = group
        self._progress = progress
        self._topology = group._job.assumed_topology(group._members).replace(name="calibrated")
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
                self._topology = topology.replace(processor=processor)
            self._tick("one core")
            self._adopt(0)
            neighbours = [rank for rank, machine in enumerate(topology.machines) if machine == 0]
            neighbours = neighbours[: topology.cores[0]]
            if group.rank in neighbours and len(neighbours) > 1:
                with group.subgroup(neighbours) as together:
                    sizes = memory.SIZES[2:]
                    rates = [
                        memory.copy_rate(alone, n // 2, before=together.barrier) for n in sizes
                    ]
                    totals = together.allreduce(np.array(rates)).tolist()
                # Below these sizes each core works in its own cache.
                points = (
                    (float(memory.SIZES[1]), 1e15),
                    *zip(map(float, sizes), totals, strict=True),
                )
                self._topology = self._set(memory_bus=points)
        self._tick("memory bus")
        self._adopt(0)

    def _host(self, mates: Group) -> None:
        shared, platform = self._topology.shared_memory, mates._calls.platform
        overhead = "shm_overhead" if shared else "tcp_overhead"
        rates = {"direct": "shm_rate" if shared else "tcp_rate"}
        if platform.shares_memory and platform.peer_memory:
            rates["apart"] = "peer_read_rate"

        # A hypervisor moves cores about, so each call is timed at several moments.
        passes, start = [], time.monotonic()
        for _ in range(_MAX_PASSES):
            if mates.broadcast(np.array([time.monotonic() - start]))[0] < _HOST_SECONDS:
                long = [_timed(mates, "allgather", n, list(rates)) for n in memory.SIZES]
                passes.append([*_small_calls(mates), *itertools.chain(*long)])
            self._tick("messages in a host")
        if mates.rank:
            return
        timings = [
            same[0]._replace(seconds=statistics.geometric_mean(each.seconds for each in same))
            for same in zip(*passes, strict=True)
        ]

        def with_times(latency: float, each: float, switch: float) -> Topology:
            return self._set(**{overhead: each}, context_switch=switch).replace(local=Link(latency))

        processor = self._topology.processor
        guesses = (
            self._topology.local.latency,
            getattr(processor, overhead),
            processor.context_switch,
        )
        small = [timing for timing in timings if timing.nbytes not in memory.SIZES]
        best = fit(lambda *values: with_times(*values).restricted(self._mates), guesses, small)
        self._topology = with_times(*best)
        for name, rate in rates.items():
            points = [
                (timing.nbytes * (1 + 1 / mates.size), self._fit_rate(rate, timing))
                for timing in timings
                if timing.algorithm == name and timing not in small
            ]
            self._topology = self._set(**{rate: tuple(points)})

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


def _timed(group: Group, collective: str, nbytes: int, names: Sequence[str]) -> list[Timing]:
    times = measure(group, collective, nbytes, names, seconds=0.1)
    return [Timing(collective, name, nbytes, t) for name, t in zip(names, times, strict=True)]


def _small_calls(group: Group) -> list[Timing]:
    """One round of many messages, many rounds of one, and a chain with one rank at work."""
    blocks = _timed(group, "allgather", _SMALL_BYTES * group.size, ["direct", "ring", "bruck"])
    return blocks + _timed(group, "broadcast", _SMALL_BYTES, ["chain", "direct"])
