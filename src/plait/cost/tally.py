"""The loads that `plait.cost.loads` finds step by step, found on arrays for a million steps.

Steps that differ only in their peers and chunks ask the same of a core, and are priced once.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from typing import Any

import numpy as np

from plait.cost import work
from plait.cost.loads import Phase, Stage, is_priced_in_place
from plait.cost.rounds import act_of
from plait.cost.wiring import Load, SwitchedWiring, Wiring
from plait.cost.work import Work
from plait.schedule.collectives import Collective
from plait.schedule.graph import Graph, Numbers, grouped
from plait.schedule.steps import Buffer
from plait.topology import Topology
from plait.topology.parts import Pair

Works = np.ndarray[Any, np.dtype[np.float64]]
"""A column for each field of `Work`."""


def suits(topology: Topology) -> bool:
    """Whether no ranks share a core, and no streams compete at a NIC."""
    is_crowded = any(map(operator.gt, Counter(topology.machines).values(), topology.cores))
    return not is_crowded and not topology.card_contention


def tally(graph: Graph, topology: Topology, collective: Collective) -> Phase:
    """For ordinary arrays. Which rounds recur is left to `plait.cost.overlap`."""
    messages, count = graph.messages, len(graph.steps)
    sent_in = graph.round[messages.sender]
    received_in = np.full(count, -1)
    np.maximum.at(received_in, messages.receiver, sent_in)
    receives = received_in >= 0
    sends = ~receives
    sends[messages.sender] = True
    rounds = int(graph.round[sends].max(initial=-1)) + 1

    kind, *works = _kinds(graph, topology, collective)
    machines = np.array(topology.machines)
    busiest = np.zeros((rounds, len(Work._fields)))
    bus = np.zeros((rounds, len(topology.cores)))
    by_rank = np.zeros((graph.size, len(Work._fields)))
    for steps, numbers, of_kind in zip(
        (sends, receives), (graph.round, received_in), works, strict=True
    ):
        keys, own = _sums(numbers[steps] * graph.size + graph.rank[steps], kind[steps], of_kind)
        number, rank = np.divmod(keys, graph.size)
        most = np.zeros_like(busiest)
        np.maximum.at(most, number, own)
        busiest += most
        read, written = (own[:, Work._fields.index(field)] for field in ("read", "written"))
        np.add.at(bus, (number, machines[rank]), (read + written) / 2)
        sliced = steps & (graph.width > 0)  # signals go with the first slice only
        rank, own = _sums(graph.rank[sliced], kind[sliced], of_kind)
        by_rank[rank] += own

    whole = _traffic(graph, np.arange(len(sent_in)))
    wiring = SwitchedWiring(topology, whole) if topology.switches else Wiring(topology)
    by_round, starts = grouped(sent_in, rounds)
    stages = []
    for at, (first, end) in enumerate(itertools.pairwise(starts)):
        traffic = _traffic(graph, by_round[first:end])
        with_data = [pair for pair, load in traffic.items() if load.chunks]
        stages.append(
            Stage(
                times=1,
                latency=wiring.latency(traffic) if traffic else 0.0,
                wires=wiring.loads(traffic, busiest=True),
                work=Work(*busiest[at].tolist()),
                bus=float(bus[at].max()),
                recurs=False,
                data_latency=wiring.latency(with_data) if with_data else 0.0,
            )
        )
    cores = {
        Work(*own): f"the core of rank {rank}"
        for rank, own in reversed(list(enumerate(by_rank.tolist())))
    }
    return Phase(stages, wiring.loads(whole), cores, wiring)


def _kinds(
    graph: Graph, topology: Topology, collective: Collective
) -> tuple[Numbers, Works, Works]:
    """Each step's kind, and the work of sending and of receiving for each kind."""
    messages, count = graph.messages, len(graph.steps)

    def each_has(steps: Numbers) -> Numbers:
        return np.bincount(steps, minlength=count)

    hosts = np.array(topology.hosts)
    source, target = graph.rank[messages.sender], graph.rank[messages.receiver]
    by_shm = (hosts[source] == hosts[target]) & topology.shared_memory
    shm_targets, shm_sources = (
        each_has(messages.sender[by_shm]),
        each_has(messages.receiver[by_shm]),
    )
    answers = np.isin(
        messages.sender[by_shm] * graph.size + target[by_shm],
        messages.receiver[by_shm] * graph.size + source[by_shm],
    )
    local: list[Any] = list(itertools.compress(graph.sources, (~graph.is_message).tolist()))
    buffers = np.array([runs[0].buffer for runs in local], np.int64)
    readers = graph.source_step[~graph.is_message]
    traits = [
        graph.width,
        each_has(messages.sender),
        each_has(messages.receiver),
        shm_targets,
        shm_sources,
        each_has(messages.sender[by_shm][answers]),
        np.array([runs[0].buffer if runs else -1 for runs in graph.column("into")], np.int64) + 1,
        *(each_has(readers[buffers == buffer]) for buffer in Buffer),
    ]
    kind = np.zeros(count, np.int64)
    for trait in traits:  # numbered afresh each time, so that the numbers stay small
        _, examples, kind = np.unique(
            kind * (trait.max(initial=0) + 1) + trait, return_index=True, return_inverse=True
        )
    in_place, sending, receiving = is_priced_in_place(collective), [], []
    for at in examples.tolist():
        act = act_of(collective, int(graph.rank[at]), graph.size, graph.steps[at], graph.turn[at])
        sending.append(work.of_sending(act, int(shm_targets[at]), in_place))
        receiving.append(work.of_receiving(act, int(shm_sources[at]), in_place))
    shape = len(examples), len(Work._fields)
    return kind, np.array(sending, float).reshape(shape), np.array(receiving, float).reshape(shape)


def _sums(keys: Numbers, kind: Numbers, of_kind: Works) -> tuple[Numbers, Works]:
    """The keys that occur, and the work of the steps that have each."""
    pairs, times = np.unique(keys * len(of_kind) + kind, return_counts=True)
    keys, kind = np.divmod(pairs, len(of_kind))
    keys, starts = np.unique(keys, return_index=True)
    return keys, np.add.reduceat(of_kind[kind] * times[:, None], starts)


def _traffic(graph: Graph, messages: Numbers) -> dict[Pair, Load]:
    pairs, which = np.unique(graph.pairs[messages], return_inverse=True)
    chunks = np.bincount(which, graph.width[graph.messages.sender[messages]])
    sources, targets = np.divmod(pairs, graph.size)
    loads = map(Load, np.bincount(which).tolist(), chunks.tolist())
    return dict(zip(zip(sources.tolist(), targets.tolist(), strict=True), loads, strict=True))
