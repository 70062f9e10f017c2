"""The candidates for a call, their prices, the winner, and why each of the others loses."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from plait.cost import units
from plait.cost.bounds import Bound, lower_bound
from plait.cost.candidate import Candidate
from plait.cost.candidates import candidates, growth_of, objection
from plait.cost.choice import choose
from plait.cost.model import PARTS, Profile
from plait.cost.notes import notes_on
from plait.cost.pricing import Price, check_size, price_of
from plait.cost.tuning import Platform
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import collective_named
from plait.topology import Topology
from plait.topology.printable import printable

_CLOSE = 1.02

Half = bool | Literal["float16", "bfloat16"]


class Entry(NamedTuple):
    name: str
    price: Price
    why: str
    """Why it is not chosen; empty for the one that is."""
    candidate: Candidate
    """It can be passed as `algorithm=`."""
    notes: tuple[str, ...] = ()
    """On a schedule of the user's: its mapping, its useless sends, and its file's range."""


class Explanation(NamedTuple):
    """What `explain` returns. Printing it lists the candidates."""

    collective: str
    nbytes: int
    topology: Topology
    chosen: str
    candidates: list[Entry]
    """The chosen one first, and then by price."""
    bound: Bound

    def __str__(self) -> str:
        head = f"{self.collective} of {units.size(self.nbytes)} on {self.topology.name}"
        rows = (
            f"{e.name}: {units.duration(e.price.seconds)}; {e.why or 'chosen'}"
            for e in self.candidates
        )
        bound = f"bound: {units.duration(self.bound.seconds)}, set by {self.bound.cause}"
        return "\n  ".join(map(printable, [head, *rows, bound]))


def explain(
    collective: str,
    nbytes: int,
    topology: Topology,
    *,
    schedules: Iterable[Schedule] = (),
    root: int = 0,
    half: Half = False,
    multicast: bool = False,
    shared: bool = False,
) -> Explanation:
    """Price the built-ins and `schedules` for a whole vector of `nbytes`.

    `half` is "float16", or "bfloat16" or True, for such elements. On one host they must round
    once, and across hosts float16's partial results travel as float32.
    `multicast` says that the network carries it. With `shared`, the prices are those on shared
    arrays. The choice is the same, since ranks may mix the two kinds.
    """
    if half not in (False, True, "float16", "bfloat16"):
        raise UsageError(f"half is {half!r}, but must be 'float16', 'bfloat16', True or False")
    platform = Platform.of(topology, multicast=multicast)
    return explain_on(platform, collective, nbytes, topology, schedules, root, half, shared=shared)


def explain_on(
    platform: Platform,
    collective: str,
    nbytes: int,
    topology: Topology,
    schedules: Iterable[Schedule],
    root: int,
    half: Half = False,
    *,
    shared: bool = False,
) -> Explanation:
    definition, schedules = collective_named(collective), tuple(schedules)
    definition.check_group(topology.size, root)
    nbytes, root = check_size(nbytes) * (collective != "barrier"), root * definition.rooted
    every = candidates(collective, topology, root, schedules, platform.multicast)
    for schedule in schedules:
        if (schedule.collective, schedule.size, schedule.root) != (collective, topology.size, root):
            call = (
                f"{collective} on {topology.size} ranks{f' with root {root}' * definition.rooted}"
            )
            raise UsageError(f"{schedule!r} cannot run {call}")
    names = [candidate.name for candidate in every]
    if len(set(names)) < len(names):
        raise UsageError(f"two candidates are named {max(names, key=names.count)!r}; rename one")

    bound = lower_bound(collective, topology, nbytes, root, shared=shared)
    profiles = [Profile(candidate, topology, platform, shared=shared) for candidate in every]
    block_bytes = -(-nbytes // profiles[0].blocks)
    must_round_once = bool(half) and platform.one_machine
    widens = half == "float16" and not must_round_once
    chosen = choose(
        collective,
        topology,
        block_bytes,
        platform=platform,
        half=bool(half),
        widens=widens,
        root=root,
        schedules=schedules,
    ).candidate.name
    moved = {p: nbytes * growth_of(p.candidate, widens=widens) for p in profiles}
    priced = sorted(
        ((profile, price_of(profile, moved[profile], bound)) for profile in profiles),
        key=lambda pair: (pair[0].candidate.name != chosen, pair[1].seconds),
    )
    entries = []
    for profile, price in priced:
        candidate = profile.candidate
        why = objection(candidate, must_round_once=must_round_once)
        if candidate.name != chosen and not why:
            why = _why(profile, price, *priced[0], moved)
            if shared and price.seconds * _CLOSE < priced[0][1].seconds:
                why = f"it is faster than {chosen} here, but the choice is that for ordinary arrays"
        given = (each for each in schedules if each.name == candidate.name)
        notes = tuple(note for each in given for note in notes_on(each, profile, profiles))
        entries.append(Entry(candidate.name, price, why, candidate, notes))
    return Explanation(collective, nbytes, topology, chosen, entries, bound)


def _why(
    loser: Profile, price: Price, winner: Profile, best: Price, moved: dict[Profile, int]
) -> str:
    rival = winner.candidate.name
    if price.seconds < best.seconds * _CLOSE:
        return f"it is as fast as {rival}"
    part = max(PARTS, key=lambda name: getattr(price, name) - getattr(best, name))
    if part == "wire":
        return _why_by_wire(loser, price, moved[loser])
    (core, own), (_, rivals) = loser.busiest_core(), winner.busiest_core()
    if part == "latency":
        if loser.rounds > winner.rounds:
            return f"it takes {loser.rounds} rounds, where {rival} takes {winner.rounds}"
        mine, theirs = (work.shm_messages + work.tcp_messages for work in (own, rivals))
        if mine > theirs:
            return f"{core} handles {mine:g} messages a slice, against {theirs:g} in {rival}"
        return f"its rounds cross slower links, or recur in more slices, than those of {rival}"
    amounts = [
        (work.reduced if part == "reduce" else work.passed - work.reduced)
        * _chunk(each, moved[each])
        for work, each in ((own, loser), (rivals, winner))
    ]
    verb = "reduces" if part == "reduce" else "copies"
    if amounts[0] > amounts[1] * _CLOSE:
        return (
            f"{core} {verb} {units.size(amounts[0])}, against {units.size(amounts[1])} in {rival}"
        )
    return f"it {verb} no more than {rival}, but more slowly or with fewer cores at a time"


def _chunk(profile: Profile, nbytes: int) -> float:
    return nbytes / profile.blocks / profile.chunks


def _why_by_wire(loser: Profile, price: Price, nbytes: int) -> str:
    wire, load = next(iter(loser.wires().items()))
    carried = load.chunks * _chunk(loser, nbytes)
    chunks = f"{load.chunks:g} chunk{'s' * (load.chunks != 1)} ({units.size(carried)})"
    why = f"{wire.name} carries {chunks} at {units.rate(wire.bandwidth)}"
    links = [*loser.topology.links.values(), loser.topology.remote]
    speeds = [link.bandwidth for link in links if link and link.bandwidth < math.inf]
    if wire.name.startswith("link") and (share := wire.bandwidth / max([1.0, *speeds])) < 0.9:
        why += f", {share:.0%} of the fastest link's speed"
    if (busy := carried / wire.bandwidth / price.seconds) < 0.75:
        why += f", and is busy for only {busy:.0%} of the time, as the rounds take turns"
    return why
