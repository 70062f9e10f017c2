"""What programs ask of a topology's links and cores, round by round and whatever the size."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plait.algorithms.samples import Sample
from plait.cost import work
from plait.cost.rounds import AHEAD, Act, Round, rounds_of
from plait.cost.wiring import Load, SwitchedWiring, Wire, Wiring, add_load, card_of, total_loads
from plait.cost.work import NONE, Work
from plait.schedule.collectives import Collective
from plait.schedule.steps import Program
from plait.topology import Topology
from plait.topology.parts import Pair


class Stage(NamedTuple):
    """A round's demands."""

    times: float
    latency: float
    wires: dict[Wire, Load]
    work: Work
    """Of the busiest sender and then the busiest receiver, or of a core that ranks share."""
    bus: float
    """The busiest machine's use of its memory bus, in chunks copied."""
    recurs: bool
    """Whether ranks must wait for it again in every slice, so that it cannot be pipelined."""
    data_latency: float
    """Without the signals, which go with the first slice only."""


class Phase(NamedTuple):
    stages: list[Stage]
    wires: dict[Wire, Load]
    cores: dict[Work, str]
    """The work of each kind of core for a slice, and one that has it."""
    wiring: Wiring
    has_zero_copy: bool = False
    """Whether a rank must hear at its end that peers have read its shared arrays."""


def phases_of(
    programs: Sequence[Program],
    topology: Topology,
    collective: Collective,
    multicasts: bool,
    sample: Sample | None = None,
    *,
    zero_copy: bool = False,
) -> list[Phase]:
    """`programs` are those of all ranks, or of `sample` on a regular topology.

    With `multicasts`, data for other hosts leaves its sender once. With `zero_copy`, the arrays are
    shared, and the proof lets peers read them.
    """
    ledger = _Ledger(topology, collective, multicasts, sample)
    ahead = sample is not None and sample.others_are_ahead
    return [
        ledger.phase(
            rounds_of(programs, collective, phase, others_are_ahead=ahead, zero_copy=zero_copy)
        )
        for phase in range(len(programs[0].phases))
    ]


def with_true_wires(
    phases: list[Phase], programs: Iterable[Program], topology: Topology, collective: Collective
) -> list[Phase]:
    """`phases` of a sample on the evened topology, with the totals of all ranks on the real links.

    So a cut that the sample cannot see still sets the price. `programs` may be lazy.
    """
    if topology.remote or topology.shared or topology.card < math.inf or not topology.links:
        return phases
    totals = total_loads(programs, topology, collective)
    return [phase._replace(wires=totals[number]) for number, phase in enumerate(phases)]


def is_priced_in_place(collective: Collective) -> bool:
    return collective.has_in_place_form and not collective.per_rank


def _traffic_of(acts: Iterable[Act]) -> dict[Pair, Load]:
    sent: dict[Pair, list[float]] = defaultdict(list)
    for act in acts:
        for target in act.targets:
            sent[act.rank, target].append(act.chunks)
    return {pair: Load(len(messages), sum(messages)) for pair, messages in sent.items()}


def _on_cycles(rounds: Iterable[Round], given_all: bool) -> set[int]:
    """The ranks whose data depends on what they sent themselves, and those between them."""
    sending = [act for each in rounds for act in each.sending if act.chunks and act.targets]
    targets: dict[int, set[int]] = defaultdict(set)
    sources: dict[int, set[int]] = defaultdict(set)
    for act in sending:
        targets[act.rank].update(act.targets)
    for act in (act for each in rounds for act in each.receiving if act.chunks):
        sources[act.rank].update(act.sources)
    ranks = {rank for rank in targets if rank in sources}
    if not given_all:  # a cycle through a sample shows as an answer, or as a way round the group
        return {r for r in ranks if targets[r] & sources[r] or r == 0 < max(sources[r])}
    while loose := {r for r in ranks if not (targets[r] & ranks and sources[r] & ranks)}:
        ranks -= loose
    return ranks


class _Ledger:
    def __init__(
        self, topology: Topology, collective: Collective, multicasts: bool, sample: Sample | None
    ) -> None:
        self._topology = topology
        self._wiring = Wiring(topology)
        self._in_place = is_priced_in_place(collective)
        self._writes_input = self._in_place and collective.reduces and not collective.rooted
        self._multicasts = multicasts
        self._sample = sample
        self._senders: dict[Wire, set[int]] = defaultdict(set)
        self._host_sizes = Counter(topology.hosts)
        self._machine_sizes = Counter(topology.machines)
        self._is_crowded = any(map(operator.gt, self._machine_sizes.values(), topology.cores))

    def phase(self, rounds: dict[int, Round]) -> Phase:
        stretch = self._sample.stretch if self._sample else 1
        cyclic = _on_cycles(list(rounds.values()), self._sample is None)
        stages, wires = [], dict[Wire, Load]()
        by_rank: dict[int, Work] = defaultdict(lambda: NONE)
        has_zero_copy = any(
            self._by_shm(act.rank, act.zero_copy_sources)
            for each in rounds.values()
            for act in each.receiving
        )
        helpers = self._helpers(list(rounds.values())) if has_zero_copy else set()
        if self._topology.switches:
            traffic = _traffic_of(act for each in rounds.values() for act in each.sending)
            self._wiring = SwitchedWiring(self._topology, traffic)
            wires = self._wiring.loads(traffic)
        for number, each in rounds.items():
            stage, works = self._stage(each, cyclic, helpers)
            for wire, (messages, chunks) in () if self._topology.switches else stage.wires.items():
                add_load(wires, wire, messages * each.times, chunks * each.times)
            for rank, own in works.items():
                by_rank[rank] = by_rank[rank].plus(own.times(each.times))
            if number != AHEAD and (each.receiving or stretch == 1):
                stages.append(stage._replace(times=stage.times * stretch))
        cores = {own: f"the core of rank {rank}" for rank, own in reversed(by_rank.items())}
        for machine, total in self._crowded(by_rank, stretch).items():
            cores[total] = f"each core of machine {machine}"
        stages = [stage._replace(wires=self._contended(stage.wires)) for stage in stages]
        return Phase(stages, self._contended(wires), cores, self._wiring, has_zero_copy)

    def _helpers(self, rounds: list[Round]) -> set[int]:
        """The ranks with a core to themselves and nothing to do but send to one peer."""
        targets: dict[int, set[int]] = defaultdict(set)
        busy = {act.rank for each in rounds for act in each.receiving if act.chunks}
        for act in (act for each in rounds for act in each.sending if act.chunks):
            targets[act.rank].update(act.targets)
            if work.of_sending(act, 0, self._in_place).written:
                busy.add(act.rank)
        idle = {rank for rank, peers in targets.items() if len(peers) == 1} - busy
        return set() if self._is_crowded else idle

    def _contended(self, wires: dict[Wire, Load]) -> dict[Wire, Load]:
        """A NIC that several senders compete for delivers less."""
        if not self._topology.card_contention:
            return wires
        left = 1 - self._topology.card_contention
        return {
            wire._replace(bandwidth=wire.bandwidth * left)
            if len(self._senders[wire]) > 1
            else wire: load
            for wire, load in wires.items()
        }

    def _stage(
        self, each: Round, cyclic: set[int], helpers: set[int]
    ) -> tuple[Stage, dict[int, Work]]:
        wires: dict[Wire, Load] = {}
        sending: dict[int, Work] = defaultdict(lambda: NONE)
        receiving: dict[int, Work] = defaultdict(lambda: NONE)
        sliced: dict[int, Work] = defaultdict(lambda: NONE)  # signals go with the first slice only
        latencies, of_data = [0.0], [0.0]
        for act in each.sending:
            by_shm = self._by_shm(act.rank, act.targets)
            if by_shm and act.sent_from is not None:
                own = work.of_sending_zero_copy(
                    act, by_shm, self._in_place, writes_input=self._writes_input
                )
            else:
                own = work.of_sending(act, by_shm, self._in_place)
            carried: list[float] = []
            if act.targets and self._sample:
                carried = [self._carry_sampled(wires, act, act.targets, outward=True)]
            if listeners := self._multicast_with(act, len(act.targets) - by_shm):
                own = work.in_datagrams(own, act, listeners, sends=True)
                pairs = ((act.rank, target) for target in act.targets)
                latency = max(carried) if carried else self._wiring.latency(pairs)
                carried.append(2 * latency)  # the sender waits for credit
                spared = len(self._remote(act.rank, act.targets)[1:])
                add_load(wires, self._nic(act.rank, outward=True), spared, -spared * act.chunks)
            sending[act.rank] = sending[act.rank].plus(own)
            if act.chunks:
                sliced[act.rank] = sliced[act.rank].plus(own)
            latencies += carried
            of_data += carried if act.chunks else ()
        if not self._sample and (traffic := _traffic_of(each.sending)):
            latencies.append(self._wiring.latency(traffic))
            for wire, load in self._wiring.loads(traffic, busiest=True).items():
                add_load(wires, wire, *load)
            if with_data := [pair for pair, load in traffic.items() if load.chunks]:
                of_data.append(self._wiring.latency(with_data))
                self._note_senders(with_data)
        for act in each.receiving:
            by_shm = self._by_shm(act.rank, act.sources)
            own = work.of_receiving(act, by_shm, self._in_place)
            if shared := self._by_shm(act.rank, act.zero_copy_sources):
                is_helped = helpers.issuperset(act.sources)
                own = work.read_in_shared_arrays(own, act, shared, is_helped=is_helped)
            if roots := self._multicast_with(act, len(act.sources) - by_shm):
                own = work.in_datagrams(own, act, roots, sends=False)
            receiving[act.rank] = receiving[act.rank].plus(own)
            if act.chunks:
                sliced[act.rank] = sliced[act.rank].plus(own)
        for act, sources in each.arrivals:
            latencies.append(self._carry_sampled(wires, act, sources, outward=False))
            of_data += latencies[-1:] if act.chunks else ()

        by_rank = {
            rank: sending.get(rank, NONE).plus(receiving.get(rank, NONE))
            for rank in sorted({*sending, *receiving})
        }
        alone = work.most(sending.values()).plus(work.most(receiving.values()))
        has_messages = len(latencies) > 1
        waking = {rank: own._replace(switches=has_messages) for rank, own in by_rank.items()}
        crowded = self._crowded(waking, 1).values()
        busiest = work.most([alone._replace(switches=has_messages and bool(crowded)), *crowded])
        machines = self._by_machine(by_rank, 1).values()
        bus = max([0.0, *((total.read + total.written) / 2 for total in machines)])
        recurs = any(act.rank in cyclic for act in each.sending if act.chunks)
        return Stage(each.times, max(latencies), wires, busiest, bus, recurs, max(of_data)), sliced

    def _multicast_with(self, act: Act, peers_without_shm: int) -> int:
        return peers_without_shm if self._multicasts and act.chunks else 0

    def _remote(self, rank: int, peers: Sequence[int]) -> list[int]:
        hosts = self._topology.hosts
        return [peer for peer in peers if hosts[peer] != hosts[rank]]

    def _by_machine(self, by_rank: dict[int, Work], stretch: float) -> dict[int, Work]:
        machines, sample = self._topology.machines, self._sample
        totals: dict[int, Work] = defaultdict(lambda: NONE)
        for rank, own in by_rank.items():
            totals[machines[rank]] = totals[machines[rank]].plus(own)
        if sample is None or (sample.stretch > 1 and stretch == 1):
            return totals
        # The ranks that are not sampled do what the least busy of the sampled ones does.
        for machine, total in totals.items():
            works = [by_rank.get(rank, NONE) for rank in sample.ranks if machines[rank] == machine]
            if others := self._machine_sizes[machine] - len(works):
                usual = works[len(works) // 2] if stretch > 1 else min(works, key=sum)
                totals[machine] = total.plus(usual.times(others))
        return totals

    def _crowded(self, by_rank: dict[int, Work], stretch: float) -> dict[int, Work]:
        """The work of a core, on each machine that has more ranks than cores."""
        cores = self._topology.cores
        if not self._is_crowded:
            return {}
        return {
            machine: total.times(1 / cores[machine])
            for machine, total in self._by_machine(by_rank, stretch).items()
            if self._machine_sizes[machine] > cores[machine]
        }

    def _by_shm(self, rank: int, peers: Sequence[int]) -> int:
        topology = self._topology
        if not topology.shared_memory or not peers:
            return 0
        if self._sample:
            return sum(crossing == 0 for crossing in self._crossings(rank, peers))
        return sum(topology.hosts[peer] == topology.hosts[rank] for peer in peers)

    def _note_senders(self, pairs: Iterable[Pair]) -> None:
        topology = self._topology
        for pair in pairs if topology.card_contention else ():
            for near, far in itertools.pairwise(topology.route(*pair)):
                if topology.hosts[near] != topology.hosts[far]:
                    self._senders[self._nic(far, outward=False)].add(near)

    def _nic(self, rank: int, *, outward: bool) -> Wire:
        return card_of(self._topology, rank, outward=outward)

    def _crossings(self, rank: int, peers: Sequence[int]) -> list[int]:
        """For each peer, how many messages like this rank's cross the NIC of its host."""
        assert self._sample is not None
        hosts, size = self._topology.hosts, self._topology.size
        host, mates = hosts[rank], self._sample.mates
        count = self._host_sizes[host]
        if count == size:
            return [0] * len(peers)
        if count > 1 and mates == "shifted":
            if hosts[count - 1] != 0:  # the ranks of a host are not neighbours
                return [count] * len(peers)
            return [min(count, (peer - rank) % size, (rank - peer) % size) for peer in peers]
        count = 1 if mates == "idle" else min(count, self._sample.most_alike)
        return [count * (hosts[peer] != host) for peer in peers]

    def _carry_sampled(
        self, wires: dict[Wire, Load], act: Act, peers: Sequence[int], *, outward: bool
    ) -> float:
        """Load what a sampled rank's messages pass, and their like from the rest of its host."""
        topology = self._topology
        crossings = self._crossings(act.rank, peers)
        crossing = sum(crossings)
        link = (topology.remote if crossing else None) or topology.local
        peer = peers[crossings.index(max(crossings))]
        near, far = (act.rank, peer) if outward else (peer, act.rank)
        add_load(wires, Wire(f"link {near}→{far}", link.bandwidth, link.burst), 1, act.chunks)
        add_load(wires, self._nic(act.rank, outward=outward), crossing, crossing * act.chunks)
        if act.chunks and not outward:
            senders = (peer for peer, count in zip(peers, crossings, strict=True) if count)
            self._senders[self._nic(act.rank, outward=False)].update(itertools.islice(senders, 2))
        if outward and self._sample:  # the targets that are sampled too have no arrivals for it
            for target in set(self._sample.ranks).intersection(peers):
                count = crossings[peers.index(target)]
                add_load(wires, self._nic(target, outward=False), count, count * act.chunks)
                if count and act.chunks:
                    self._senders[self._nic(target, outward=False)].add(act.rank)
        return link.latency
