"""Sorts the steps of programs into rounds. A message's round is the number of those before it on
the longest chain of messages that it has to wait for.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from plait.errors import ScheduleError
from plait.schedule.collectives import Collective
from plait.schedule.steps import Action, Buffer, Lane, Peer, Position, Program, Repeat, Step

AHEAD = -1
"""The round of messages that nobody waits for. They only take up capacity."""


class Act(NamedTuple):
    """A step as the model sees it."""

    rank: int
    sources: Sequence[int]
    targets: Sequence[int]
    chunks: float
    own_operands: tuple[Buffer, ...]
    stores: Buffer | None
    steps: int = 1
    """If above 1, this stands for that many steps, with one peer each."""
    keeps: bool = False
    """Whether it stores a message beside working on it, as Adasum does."""
    strided: float = 0
    is_scattered: bool = False
    row_starts: float = 0
    """This field and the two before it are as in `Volume`."""
    sent_from: Buffer | None = None
    """The shared array in which its receivers read the message."""
    zero_copy_sources: Sequence[int] = ()
    """Those of `sources` in whose shared arrays it reads."""


class Round:
    def __init__(self) -> None:
        self.times = 1
        self.sending: list[Act] = []
        """Steps that send this round's messages, or that are local."""
        self.receiving: list[Act] = []
        self.arrivals: list[tuple[Act, Sequence[int]]] = []
        """Messages from ranks whose programs are not given, with those ranks."""


class _Entry(NamedTuple):
    act: Act
    source_channels: Sequence[int]
    target_channels: Sequence[int]
    after: tuple[Position, ...]
    times: int
    may_be_zero_copy: bool


def rounds_of(
    programs: Sequence[Program],
    collective: Collective,
    phase: int,
    *,
    others_are_ahead: bool = False,
    zero_copy: bool = False,
) -> dict[int, Round]:
    """Ranks whose programs are missing keep step with those that are given, or are ahead."""
    sorter = _Sorter({program.rank for program in programs}, others_are_ahead)
    is_sample = len(programs) < programs[0].size
    unfinished = []
    for program in programs:
        clocks: list[list[int]] = [[] for _ in program.phases[phase]]
        for lane, own in zip(program.phases[phase], clocks, strict=True):
            entry_of = functools.partial(_entry, program, collective, zero_copy)
            entries = _entries(entry_of, lane, program.size, is_sample, alone=len(programs) == 1)
            unfinished.append(sorter.follow(entries, own, clocks))
    while unfinished:
        taken = sorter.taken
        unfinished = [lane for lane in unfinished if next(lane, False)]
        if unfinished and sorter.taken == taken:
            raise ScheduleError("the programs wait for each other")
    return dict(sorted(sorter.rounds.items()))


def _entries(
    entry_of: Callable[[Step, int], _Entry], lane: Lane, size: int, abridge: bool, *, alone: bool
) -> Iterator[_Entry]:
    for item in lane:
        if not isinstance(item, Repeat):
            yield entry_of(item, 0)
            continue
        peers = [p for s in item.steps for p in (*s.sources, *s.to) if isinstance(p, Peer)]
        moves = any(peer.move for peer in peers)
        if abridge and len(item.steps) == len(peers) and _is_one_way(item):
            for step, peer in zip(item.steps, peers, strict=True):
                yield _fan(entry_of(step, 0), size, item.times, peer)
        elif abridge and len(item.steps) == 1 and not peers:
            entry = entry_of(item.steps[0], 0)
            yield entry._replace(act=entry.act._replace(steps=item.times))
        elif abridge and alone and not moves:
            yield from (entry_of(step, 0)._replace(times=item.times) for step in item.steps)
        else:
            yield from (entry_of(s, turn) for turn in range(item.times) for s in item.steps)


def act_of(collective: Collective, rank: int, size: int, step: Step, turn: int) -> Act:
    def ranks(peers: Iterable[Peer]) -> list[int]:
        return [(peer.rank + turn * peer.move) % size for peer in peers]

    sources = ranks(each for each in step.sources if isinstance(each, Peer))
    own = tuple(each[0].buffer for each in step.sources if not isinstance(each, Peer) and each)
    stores = step.into[0].buffer if step.into else None
    volume = collective.volume(rank, step)
    keeps = step.action == Action.MEASURE
    return Act(rank, sources, ranks(step.to), volume.chunks, own, stores, 1, keeps, *volume[1:])


def _entry(
    program: Program, collective: Collective, zero_copy: bool, step: Step, turn: int
) -> _Entry:
    act = act_of(collective, program.rank, program.size, step, turn)
    if zero_copy and (home := program.unroll((step,))[0].zero_copy_chunks()):
        act = act._replace(sent_from=home[0].buffer)
    channels = (
        [p.channel for p in step.sources if isinstance(p, Peer)],
        [p.channel for p in step.to],
    )
    return _Entry(act, *channels, step.after, 1, zero_copy and act.chunks > 0)


def _is_one_way(repeat: Repeat) -> bool:
    """Whether its steps all send or all receive, so that none waits for what another began."""
    return len({bool(step.to) for step in repeat.steps}) == 1


def _fan(entry: _Entry, size: int, times: int, peer: Peer) -> _Entry:
    """A send or a receive that is repeated, with one peer or with one after another."""
    ranks = [(peer.rank + turn * peer.move) % size for turn in range(times)]
    channels = [peer.channel] * times
    act = entry.act._replace(steps=times)
    if act.targets:
        return entry._replace(act=act._replace(targets=ranks), target_channels=channels)
    return entry._replace(act=act._replace(sources=ranks), source_channels=channels)


class _Sorter:
    def __init__(self, given: set[int], others_are_ahead: bool) -> None:
        self.rounds: dict[int, Round] = defaultdict(Round)
        self.taken = 0
        self._given = given
        self._others_are_ahead = others_are_ahead
        self._in_flight: dict[tuple[int, int, int], deque[tuple[int, bool]]] = defaultdict(deque)
        """The round of each message, and whether it goes zero-copy."""

    def follow(
        self, entries: Iterator[_Entry], own: list[int], clocks: list[list[int]]
    ) -> Iterator[bool]:
        """Sort one lane, yielding whenever it has to wait. `own` gets each step's round."""
        clock, last_sent, given = 0, -1, self._given
        last_was_staged = False
        for act, source_channels, target_channels, after, times, may_be_zero_copy in entries:
            for lane, step in after:
                while len(clocks[lane]) <= step:
                    yield True
                clock = max(clock, clocks[lane][step])
            if act.sources:
                latest, zero_copy = AHEAD, []
                for source, channel in zip(act.sources, source_channels, strict=True):
                    if source in given:
                        while not (waiting := self._in_flight[source, act.rank, channel]):
                            yield True
                        number, is_zero_copy = waiting.popleft()
                        latest = max(latest, number)
                        zero_copy += [source] * is_zero_copy
                if others := [source for source in act.sources if source not in given]:
                    # In step with this rank, they answer what it sent last.
                    ahead = self._others_are_ahead and act.chunks
                    number = AHEAD if ahead else max(last_sent, clock - 1, 0)
                    self.rounds[number].arrivals.append((act, others))
                    latest = max(latest, number)
                    zero_copy += others if may_be_zero_copy and not last_was_staged else ()
                received = act._replace(zero_copy_sources=zero_copy) if zero_copy else act
                self.rounds[latest].receiving.append(received)
                clock = max(clock, latest + 1)
            if act.targets or not act.sources:
                self.rounds[clock].sending.append(act)
            if act.targets:
                last_sent, last_was_staged = clock, act.sent_from is None
                self.rounds[clock].times = max(self.rounds[clock].times, times)
            for target, channel in zip(act.targets, target_channels, strict=True):
                if target in given:
                    self._in_flight[act.rank, target, channel].append((clock, not last_was_staged))
            own.append(clock)
            self.taken += 1
