"""The verifier's second pass: which step waits for which.

Messages match in order and a channel buffers one, so all waits are known before anything runs.
They form a graph, and the schedule can deadlock exactly when that graph has a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from plait.errors import ScheduleError
from plait.schedule import effort
from plait.schedule.steps import Peer, Program, UnrolledStep
from plait.schedule.structure import name_chunk, name_step

_LINKS_SHOWN = 6
_WORK_A_VISIT = 1 / 4  # in the units of `effort`


class Event:
    """One step of one rank, with the steps that it waits for."""

    __slots__ = (
        *("clock", "follows", "lane", "makers_of_room", "number", "phase", "rank", "senders"),
        *("receivers", "step", "time"),
    )

    def __init__(self, rank: int, phase: int, lane: int, number: int, step: UnrolledStep) -> None:
        self.rank = rank
        self.phase = phase
        self.lane = lane
        self.number = number
        self.step = step
        self.follows: list[Event] = []
        """The lane's previous step, and those named in ``after``."""
        self.senders: dict[Peer, Event] = {}
        self.receivers: list[Event] = []
        self.makers_of_room: list[Event] = []
        """The steps that take the previous message from each channel that this one sends on."""
        self.clock: dict[int, int] = {}
        """The last step of each other lane that `follows` leads to. Steps share equal clocks."""
        self.time = -1
        """Its place in one order in which the phase can run."""

    def __str__(self) -> str:
        return name_step(self.rank, self.phase, self.lane, self.number)

    def fault(self, message: str) -> ScheduleError:
        return ScheduleError(f"{self}: {message}")

    def waits_for(self) -> list[Event]:
        return [*self.follows, *self.senders.values(), *self.makers_of_room]

    def locally_follows(self, earlier: Event) -> bool:
        reached = self.number if earlier.lane == self.lane else self.clock.get(earlier.lane, -1)
        return earlier.phase < self.phase or reached >= earlier.number

    def follows_by_messages(self, earlier: Event, is_sent: Callable[[Event], bool]) -> bool:
        """Whether ``earlier`` happens before this, given only the messages that are sent.

        Waits for room do not count: a transport is free to buffer more than it promises.
        """
        seen, pending, visits = {self}, [self], 0
        while pending and earlier not in seen:
            event = pending.pop()
            visits += len(event.follows) + len(event.senders)
            for before in (*event.follows, *filter(is_sent, event.senders.values())):
                if before.time >= earlier.time and before not in seen:
                    seen.add(before)
                    pending.append(before)
        effort.spend(visits * _WORK_A_VISIT)
        return earlier in seen


def order_phase(programs: Sequence[Program], phase: int) -> list[Event]:
    """All ranks' steps of a phase, in an order in which they can run."""
    events = [event for program in programs for event in _unroll(program, phase)]
    _match_messages(events)
    ordered = _sort(events)
    if len(ordered) < len(events):
        raise _deadlock(next(event for event in events if event.time < 0))
    return ordered


def unheard(phases: Sequence[Sequence[Event]], size: int) -> tuple[int, int] | None:
    """A rank, and another from which no chain of messages reaches it; None if all hear all."""
    heard_by_rank = [1 << rank for rank in range(size)]
    for events in phases:
        at_start = heard_by_rank.copy()
        heard_by_event: dict[Event, int] = {}
        for event in events:
            heard = at_start[event.rank]
            for before in (*event.follows, *event.senders.values()):
                heard |= heard_by_event[before]
            heard_by_event[event] = heard
            heard_by_rank[event.rank] |= heard
    for rank, heard in enumerate(heard_by_rank):
        if missing := ~heard & ((1 << size) - 1):
            return rank, missing.bit_length() - 1
    return None


def _unroll(program: Program, phase: int) -> Iterator[Event]:
    lanes = [
        [Event(program.rank, phase, lane, *step) for step in enumerate(program.unroll(items))]
        for lane, items in enumerate(program.phases[phase])
    ]
    for events in lanes:
        for event in events:
            if event.number:
                event.follows.append(events[event.number - 1])
            for lane, number in event.step.after:
                if not (0 <= lane < len(lanes) and 0 <= number < len(lanes[lane])):
                    raise event.fault(f"waits for lane {lane}, step {number}, which does not exist")
                event.follows.append(lanes[lane][number])
            yield event


def _match_messages(events: list[Event]) -> None:
    sends: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
    receives: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
    for event in events:
        for peer in event.step.to:
            _use_channel(sends[event.rank, peer.rank, peer.channel], event, "sends to", peer)
        for source in event.step.sources:
            if isinstance(source, Peer):
                users = receives[source.rank, event.rank, source.channel]
                _use_channel(users, event, "receives from", source)

    for key in {**sends, **receives}:
        sender, receiver, channel = key
        sent, received = sends[key], receives[key]
        if len(sent) > len(received):
            extra = sent[len(received)]
            raise extra.fault(
                f"sends {_cargo(extra)} to rank {receiver} on channel {channel}, "
                "which is never received"
            )
        if len(received) > len(sent):
            extra = received[len(sent)]
            raise extra.fault(
                f"expects {_cargo(extra)} from rank {sender} on channel {channel}, "
                "which is never sent"
            )
        for position, (send, receive) in enumerate(zip(sent, received, strict=True)):
            if len(send.step.like) != len(receive.step.like):
                raise receive.fault(f"expects {_cargo(receive)}, but {send} sends {_cargo(send)}")
            receive.senders[Peer(sender, channel)] = send
            send.receivers.append(receive)
            if position:
                send.makers_of_room.append(received[position - 1])


def _use_channel(users: list[Event], event: Event, verb: str, peer: Peer) -> None:
    if peer.rank == event.rank:
        raise event.fault(f"{verb} itself")
    if users and (users[-1] is event or users[-1].lane != event.lane):
        clash = "twice in one step" if users[-1] is event else f"as lane {users[-1].lane} does"
        raise event.fault(f"{verb} rank {peer.rank} on channel {peer.channel} {clash}")
    users.append(event)


def _cargo(event: Event) -> str:
    like = event.step.like
    if not like:
        return "a signal"
    if len(like) == 1:
        return f"data like {name_chunk(like[0])}"
    return f"{len(like)} chunks, the first like {name_chunk(like[0])}"


def _sort(events: list[Event]) -> list[Event]:
    """The events that can ever run, each after all that it waits for."""
    waiters: dict[Event, list[Event]] = defaultdict(list)
    waits = {}
    for event in events:
        awaited = event.waits_for()
        waits[event] = len(awaited)
        for before in awaited:
            waiters[before].append(event)
    ordered = [event for event in events if not waits[event]]
    for time, event in enumerate(ordered):  # The list grows as events become ready.
        event.time = time
        _set_clock(event)
        for waiter in waiters[event]:
            waits[waiter] -= 1
            if not waits[waiter]:
                ordered.append(waiter)
    return ordered


def _set_clock(event: Event) -> None:
    if event.number:
        event.clock = event.follows[0].clock
    if news := [before for before in event.follows if not event.locally_follows(before)]:
        effort.spend(len(event.clock) + sum(len(before.clock) for before in news))
        clock = event.clock = event.clock.copy()
        for before in news:
            for lane, number in (*before.clock.items(), (before.lane, before.number)):
                clock[lane] = max(number, clock.get(lane, -1))


def _deadlock(stuck: Event) -> ScheduleError:
    blockers: dict[Event, Event] = {}
    while stuck not in blockers:
        blockers[stuck] = next(before for before in stuck.waits_for() if before.time < 0)
        stuck = blockers[stuck]
    links = []
    for event in list(blockers)[list(blockers).index(stuck) :]:
        blocker = blockers[event]
        if blocker in event.senders.values():
            links.append(f"{event} waits for {_cargo(event)} from {blocker}")
        elif blocker in event.makers_of_room:
            links.append(f"{event} has no room to send {_cargo(event)} until {blocker} receives")
        elif (blocker.lane, blocker.number) in event.step.after:
            links.append(f"{event} comes after {blocker}")
    if len(links) > _LINKS_SHOWN:
        links[_LINKS_SHOWN:] = [f"and {len(links) - _LINKS_SHOWN} more"]
    return ScheduleError("deadlock: " + "; ".join(links))
