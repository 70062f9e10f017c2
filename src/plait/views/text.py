"""Schedules, topologies and explanations in words and tables."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from plait.cost import units
from plait.cost.explanation import Explanation
from plait.cost.model import PARTS
from plait.schedule import Schedule
from plait.schedule.steps import Chunk, Peer, UnrolledStep
from plait.topology import Link, Rate, Topology
from plait.topology.parts import NO_PROCESSOR_LIMITS, TIMES
from plait.topology.printable import printable


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def of_explanation(
    explanation: Explanation, measured: Mapping[str, float], *, shared: bool = False
) -> str:
    collective, nbytes, topology, chosen, entries, bound = explanation
    rows = [["algorithm", "predicted", *["measured"] * bool(measured), *PARTS]]
    for name, price, *_ in entries:
        times = [price.seconds, *([measured[name]] if measured else []), *price[1:5]]
        rows.append([printable(name), *(units.duration(time) if time else "-" for time in times)])
    best = entries[0].price
    lines = [
        f"{collective} of {units.size(nbytes)} on {topology.name}, {topology.size} ranks"
        + ", shared arrays" * shared,
        "",
        *table(rows),
        "",
        f"{chosen} is chosen. Its bottleneck is {best.bottleneck}.",
        f"No schedule can beat {units.duration(bound.seconds)}, set by {bound.cause}.",
        "",
        *(f"{entry.name}: {entry.why}." for entry in entries if entry.why),
        *[""] * any(entry.notes for entry in entries),
        *(f"{entry.name}: {note}." for entry in entries for note in entry.notes),
    ]
    return "\n".join(map(printable, lines)).rstrip()


def of_step(step: UnrolledStep) -> str:
    def chunks(listed: Sequence[Chunk]) -> str:
        return " ".join(f"{chunk.buffer.name.lower()}[{chunk.number}]" for chunk in listed)

    def peer(each: Peer) -> str:
        return f"rank {each.rank}" + f" (channel {each.channel})" * bool(each.channel)

    sources = [peer(each) if isinstance(each, Peer) else chunks(each) for each in step.sources]
    targets = [*([chunks(step.into)] if step.into else []), *map(peer, step.to)]
    if step.like:
        words = f"{' + '.join(sources)} → {', '.join(targets)}"
    else:
        signals = [f"wait for {each}" for each in sources] + [f"signal {each}" for each in targets]
        words = ", ".join(signals)
    if step.action:
        words = f"{step.action.name.lower()}: {words}".removesuffix(": ")
    return words + "".join(f", after step {number} of lane {lane}" for lane, number in step.after)


def of_schedule(schedule: Schedule) -> Iterator[str]:
    chunks = schedule.programs[0].chunks
    yield (
        f"{printable(schedule.name)}: {schedule.collective} on {schedule.size} ranks, "
        f"{chunks} chunk{'s' * (chunks != 1)} a block"
    )
    for program in schedule.programs:
        for phase_number, phase in enumerate(program.phases):
            for lane_number, lane in enumerate(phase):
                yield ""
                yield (
                    f"rank {program.rank}"
                    + f", phase {phase_number}" * (len(program.phases) > 1)
                    + f", lane {lane_number}" * (len(phase) > 1)
                )
                for number, step in enumerate(program.unroll(lane)):
                    yield f"{number:4}  {of_step(step)}"


def _of_link(link: Link) -> str:
    speed = f"{units.rate(link.bandwidth)}, " if link.bandwidth < math.inf else ""
    return speed + units.duration(link.latency)


def _of_rate(rate: Rate) -> str:
    if not isinstance(rate, tuple):
        return units.rate(rate) if rate < math.inf else "no limit"
    return ", ".join(f"{units.rate(speed)} at {units.size(size)}" for size, speed in rate[-3:])


def of_topology(topology: Topology) -> Iterator[str]:
    hosts = topology.host_count
    name = printable(topology.name)
    has_limits = topology.processor != NO_PROCESSOR_LIMITS
    switches = f", {len(topology.switches)} switches" * bool(topology.switches)
    cores = f", {hosts} hosts, {sum(topology.cores)} cores" * (has_limits or hosts < topology.size)
    yield f"{name}: {topology.size} ranks{switches}{cores}"
    if hosts < topology.size:
        way = "shared memory" if topology.shared_memory else "the network"
        yield f"within a host: {way}, {_of_link(topology.local)}"
    if hosts > 1 and topology.remote:
        yield f"between hosts{', usually' * bool(topology.links)}: {_of_link(topology.remote)}"
    if hosts > 1 and topology.card < math.inf:
        yield f"a host's links share a card of {units.rate(topology.card)} each way"
    if hosts > 1 and topology.card_contention:
        yield f"it loses {topology.card_contention:.0%} of that when several send to it"
    for each in topology.shared:
        yield f"{printable(each.name)}: {units.rate(each.bandwidth)}"
    if len(topology.links) <= 64:
        for (source, target), link in topology.links.items():
            yield printable(f"link {source}→{target}: {_of_link(link)}")
    else:
        kinds = Counter(map(_of_link, topology.links.values()))
        yield from (f"{count} links: {kind}" for kind, count in kinds.most_common(64))
    if not has_limits:
        yield "no processor limits"
    for name, value in topology.processor._asdict().items() if has_limits else ():
        yield f"{name}: {units.duration(value) if name in TIMES else _of_rate(value)}"
