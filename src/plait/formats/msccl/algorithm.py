"""msccl-tools' JSON: algorithms, topologies and collectives, under either name of the tag."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from plait.errors import ScheduleError, UsageError
from plait.formats import files, limits
from plait.formats.format import Format
from plait.formats.msccl.threadblocks import title_of
from plait.schedule import Custom, Schedule
from plait.schedule.collectives import COLLECTIVES, Collective, Piece
from plait.schedule.dataflow import timetable_of
from plait.schedule.steps import Buffer
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology import Topology
from plait.topology.printable import printable_json
from plait.topology.widths import MAX_RANKS, Switch, Widths

_RUNTIME_NAMES = ("allgather", "alltoall", "allreduce", "reduce_scatter")

_Count = Annotated[int, Meta(ge=1, le=limits.MAX_CHUNKS)]
_Width = Annotated[int, Meta(ge=0, le=1 << 20)]


class _Topology(Struct, kw_only=True):
    name: str = ""
    switches: Annotated[list[tuple[list[int], list[int], _Width, str]], Meta(max_length=1024)] = []
    links: Annotated[list[list[_Width]], Meta(min_length=1, max_length=MAX_RANKS)]


class _Chunk(Struct):
    pre: frozenset[int]
    post: frozenset[int]
    addr: int


class _Collective(Struct):
    nodes: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    chunks: Annotated[list[_Chunk], Meta(min_length=1)]
    name: str = ""


class _Instance(Struct):
    chunks: _Count = 1


class _Step(Struct):
    rounds: _Count
    sends: list[tuple[int, int, int]]


class _Algorithm(Struct):
    instance: _Instance
    input_map: dict[int, list[int]]
    output_map: dict[int, list[int]]
    steps: list[_Step]
    collective: _Collective
    topology: _Topology


class _WithTopology(Struct):
    topology: _Topology


def read_topology(text: str, stem: str) -> Topology:
    return _widths(files.parse(text, _Topology), stem).topology()


def read_algorithms_topology(text: str, stem: str) -> Topology:
    return _widths(files.parse(text, _WithTopology).topology, stem).topology()


def read_collective(text: str, stem: str) -> tuple[Collective, int]:
    return _collective(files.parse(text, _Collective))


def read_schedule(text: str, stem: str) -> Schedule:
    file = files.parse(text, _Algorithm)
    widths = _widths(file.topology, stem)
    if widths.size != file.collective.nodes:
        sizes = f"{file.collective.nodes} ranks, but the topology {widths.size}"
        raise ScheduleError(f"the collective has {sizes}")
    steps = tuple(
        Beat(step.rounds, tuple(itertools.starmap(Send, step.sends))) for step in file.steps
    )
    timetable = Timetable(*_collective(file.collective), file.instance.chunks, steps, widths)
    limits.check_timetable(timetable)
    schedule = Schedule.of(timetable, stem)
    for buffer, given in ((Buffer.INPUT, file.input_map), (Buffer.OUTPUT, file.output_map)):
        for rank, expected in enumerate(timetable.addresses(buffer)):
            if sorted(given.get(rank, ())) != expected:
                raise ScheduleError(
                    f"{buffer.name.lower()}_map does not give rank {rank} the "
                    f"{len(expected)} addresses that the collective does"
                )
    return schedule


def _widths(file: _Topology, stem: str) -> Widths:
    size = len(file.links)
    for number, row in enumerate(file.links):
        if len(row) != size:
            raise UsageError(f"row {number} of links has {len(row)} entries, and not {size}")
    # A row is a receiver.
    links = {(a, b): file.links[b][a] for a, b in itertools.permutations(range(size), 2)}
    switches = (Switch(name, frozenset(a), frozenset(b), w) for a, b, w, name in file.switches)
    return Widths(size, links, switches, name=file.name or stem)


def _collective(file: _Collective) -> tuple[Collective, int]:
    """With its root. The file's names are no guide, so it is known by what it asks for."""
    size = file.nodes
    by_address: dict[int, list[_Chunk]] = defaultdict(list)
    for chunk in file.chunks:
        by_address[chunk.addr].append(chunk)
    if sorted(by_address) != list(range(len(by_address))):
        raise UsageError("the collective's addresses do not count from 0 without a gap")
    groups = [by_address[address] for address in range(len(by_address))]
    given = sorted((c.addr, sorted(c.pre), sorted(c.post)) for c in file.chunks)
    roots = {rank for side in (groups[0][0].pre, groups[0][0].post) for rank in sorted(side)[:1]}
    # On one rank all collectives ask for the same, and only the name tells them apart.
    by_name = sorted(COLLECTIVES.values(), key=lambda c: title_of(c.name, size, 0) != file.name)
    for collective, root in itertools.product(by_name, sorted(roots & set(range(size)))):
        count = max(collective.blocks(Buffer.INPUT, size), 1) * collective.blocks(
            Buffer.OUTPUT, size
        )
        if count == len(groups) and sorted(_chunks(collective, size, root)) == given:
            return collective, root * collective.rooted
    reduces = len(groups) < len(file.chunks)
    for address, group in enumerate(groups):
        if len({chunk.post for chunk in group}) > 1 or (
            reduces and any(len(c.pre) > 1 for c in group)
        ):
            raise UsageError(
                f"address {address}: in a collective that reduces, plait needs each chunk to "
                "start on one rank, and all chunks of an address to end on the same ranks"
            )
    pieces = [Piece(frozenset().union(*(c.pre for c in group)), group[0].post) for group in groups]
    return Custom(size, pieces, reduces=reduces), 0


def _chunks(collective: Collective, size: int, root: int) -> list[tuple[int, list[int], list[int]]]:
    """Address, pre and post, in msccl-tools' order."""
    pieces = enumerate(collective.pieces(size, root))
    if collective.name == "scan":
        return [(0, [rank], list(range(rank, size))) for rank in range(size)]
    if collective.reduces:
        return [(n, [rank], sorted(p.after)) for n, p in pieces for rank in sorted(p.before)]
    return [(n, sorted(p.before), sorted(p.after)) for n, p in pieces]


def write(schedule: Schedule) -> bytes:
    if schedule.size > MAX_RANKS:
        raise UsageError(f"plait writes msccl-tools' JSON for at most {MAX_RANKS} ranks")
    timetable = schedule.timetable or _lifted(schedule)
    collective, root, chunks, steps, widths = timetable
    ranks = range(widths.size)

    def tagged(kind: str, **fields: Any) -> dict[str, Any]:
        return {"msccl_type": kind, **fields}

    def by_rank(buffer: Buffer) -> dict[int, list[int]]:
        return {rank: own for rank, own in enumerate(timetable.addresses(buffer)) if own}

    instance = {
        "steps": len(steps),
        "extra_rounds": timetable.rounds - len(steps),
        "chunks": chunks,
    }
    algorithm = tagged(
        "algorithm",
        name=schedule.name,
        instance=tagged(
            "instance", **instance, pipeline=None, extra_memory=None, allow_exchange=False
        ),
        input_map=by_rank(Buffer.INPUT),
        output_map=by_rank(Buffer.OUTPUT),
        steps=[tagged("step", rounds=step.rounds, sends=step.sends) for step in steps],
        collective=tagged(
            "collective",
            name=title_of(collective.name, widths.size, root),
            nodes=widths.size,
            chunks=[
                tagged("chunk", pre=pre, post=post, addr=address)
                for address, pre, post in _chunks(collective, widths.size, root)
            ],
            triggers={},
            runtime_name=collective.name if collective.name in _RUNTIME_NAMES else "custom",
        ),
        topology=tagged(
            "topology",
            name=widths.name,
            switches=[(sorted(a), sorted(b), width, name) for name, a, b, width in widths.switches],
            links=[[widths.links.get((source, target), 0) for source in ranks] for target in ranks],
        ),
    )
    return printable_json(msgspec.json.encode(algorithm).decode()).encode() + b"\n"


def _lifted(schedule: Schedule) -> Timetable:
    if schedule.collective == "barrier":
        raise UsageError("msccl-tools' JSON has no barrier")
    timetable = timetable_of(schedule)
    try:
        _ = Schedule.of(timetable, schedule.name).proof
    except ScheduleError as error:
        limit = "msccl-tools' JSON gives a rank one slot for each address"
        raise UsageError(f"{limit}, and {schedule.name!r} needs more: {error}") from None
    return timetable


FORMATS = (
    Format(
        "an algorithm of msccl-tools",
        "algorithm",
        schedule=read_schedule,
        topology=read_algorithms_topology,
        writer=("msccl-json", write),
    ),
    Format("a topology of msccl-tools", "topology", topology=read_topology),
    Format("a collective of msccl-tools", "collective", collective=read_collective),
)
