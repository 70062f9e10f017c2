"""Slurm's topology.conf, and what `scontrol show topology` prints.

It says which nodes hang on which switches. It has no bandwidths, so options give those.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from plait.errors import UsageError
from plait.formats.format import Format
from plait.topology import Link, Topology
from plait.topology.options import Options
from plait.topology.parts import (
    MAX_LINKS,
    NO_PROCESSOR_LIMITS,
    Node,
    both_ways,
    without_dead_ends,
)
from plait.topology.printable import printable
from plait.topology.topology import MAX_RANKS
from plait.utils import logs

_USUAL_BANDWIDTH = 12.5e9
_FIELD = re.compile(r"""\s*(\w+)\s*=\s*(?!\w+=)("[^"]*"|\S*)""")
_KEYS = {"switchname", "switches", "nodes", "linkspeed", "blockname", "blocksizes"}
_PRINTED_KEYS = {"level", "blockindex", "blocksize", "aggregatedblock"}
_ABOVE_BLOCKS = "all blocks"


class _Switch(NamedTuple):
    line: int
    nodes: list[str]
    switches: list[str]
    speed: float
    """Of the links to its children, in any unit; 0 if it is not given."""


def is_conf(text: str) -> bool:
    return bool(re.search(r"(?i)(?:^|[\r\n])[ \t]*(?:switch|block|ring)name\s*=", text))


def read_topology(text: str, stem: str, options: Options) -> Topology:
    options.allow("link", "uplink", "latency", "nodes", "ranks_per_host")
    switches = _switches(text)
    hosts = _hosts(switches, options.text("nodes"))
    per_host = options.count("ranks_per_host", MAX_RANKS)
    if not 1 <= (size := len(hosts) * per_host) <= MAX_RANKS:
        raise UsageError(f"a topology has 1 to {MAX_RANKS} ranks, not {size}")
    ends: dict[str, Node] = {name: number for number, name in enumerate(hosts)}
    links: dict[tuple[Node, Node], Link] = {}
    if per_host > 1:  # the ranks of a node share its link
        ends = {name: f"node {name}" for name in hosts}
        links = {(rank, ends[hosts[rank // per_host]]): Link(0.0) for rank in range(size)}
    latency = options.latency()
    for child, is_node, parent, bandwidth in _cables(switches, stem, options):
        if not is_node or child in ends:
            links[ends[child] if is_node else _name(child), _name(parent)] = Link(
                latency, bandwidth
            )
    return Topology(
        [rank // per_host for rank in range(size)],
        name=stem,
        remote=None,
        links=without_dead_ends(both_ways(links)),
        processor=NO_PROCESSOR_LIMITS,
    )


def _name(switch: str) -> str:
    return f"switch {switch}" if switch.isdecimal() else switch


def _cables(
    switches: dict[str, _Switch], stem: str, options: Options
) -> Iterator[tuple[str, bool, str, float]]:
    """A child, whether it is a node, its parent, and the bandwidth between them."""
    link, uplink = options.bandwidth("link", _USUAL_BANDWIDTH), options.bandwidth("uplink", 0)
    has_speeds = all(each.speed for each in switches.values())
    slowest = min(each.speed for each in switches.values() if each.nodes)
    assumed = ["each node has 100 Gbit/s (:link=)"] * (options.text("link") is None)
    if not (uplink or has_speeds) and any(each.switches for each in switches.values()):
        assumed.append("no switch is oversubscribed (:uplink=)")
    if assumed:
        what = " and that ".join(assumed)
        logs.warn(
            printable(f"{stem}: assumed that {what}. Add those to the file's name to set them.")
        )
    parents = Counter(child for each in switches.values() for child in each.switches)
    below: dict[str, float] = {}  # all that the children of a switch can send it
    for name in _children_first(switches):
        each = switches[name]
        own = link * each.speed / slowest if has_speeds else link
        cables = [(node, True, name, own) for node in each.nodes]
        for child in each.switches:
            bandwidth = uplink or (own if has_speeds else below[child] / parents[child])
            cables.append((child, False, name, bandwidth))
        below[name] = math.fsum(cable[3] for cable in cables)
        yield from cables


def _children_first(switches: dict[str, _Switch]) -> list[str]:
    try:
        return list(TopologicalSorter({k: v.switches for k, v in switches.items()}).static_order())
    except CycleError as error:
        name = error.args[1][0]
        raise UsageError(
            f"line {switches[name].line}: the switch {name!r} is below itself"
        ) from None


def _hosts(switches: dict[str, _Switch], chosen: str | None) -> list[str]:
    """Those of the job in its order, or else all by name, with numbers in rising order."""
    known = {node for each in switches.values() for node in each.nodes}
    if chosen is None:
        return sorted(known, key=lambda n: (re.sub("[0-9]+", lambda m: m[0].zfill(20), n), n))
    hosts = expand(chosen)
    for name in (name for name in hosts if name not in known):
        raise UsageError(f"no switch has the node {name[:64]!r}")
    return hosts


def _switches(text: str) -> dict[str, _Switch]:
    switches: dict[str, _Switch] = {}
    blocks, children = [], 0
    for number, line in _lines(text):
        try:
            fields = _fields(line)
            if not (name := fields.get("switchname") or fields.get("blockname")):
                if "blocksizes" in fields or "aggregatedblock" in fields:
                    continue
                raise UsageError("expected SwitchName= or BlockName=")
            if name in switches:
                raise UsageError(f"line {switches[name].line} has {name[:64]!r} already")
            switches[name] = each = _switch(number, fields)
        except UsageError as error:
            raise UsageError(f"line {number}: {error}") from None
        blocks += [name] * ("blockname" in fields and bool(each.nodes))
        if 2 * (children := children + len(each.nodes) + len(each.switches)) > MAX_LINKS:
            raise UsageError(f"the file has more than the limit of {MAX_LINKS:,} links")
    for each in switches.values():
        for child in (child for child in each.switches if child not in switches):
            raise UsageError(f"line {each.line}: no line defines the switch {child[:64]!r}")
    if len(blocks) > 1:
        switches[_ABOVE_BLOCKS] = _Switch(0, [], blocks, 0)
    return switches


def _switch(line: int, fields: dict[str, str]) -> _Switch:
    nodes, below = (expand(fields.get(key, "")) for key in ("nodes", "switches"))
    if below and "level" in fields:  # scontrol also lists all nodes further down
        nodes = []
    if not nodes and not below and "switchname" in fields:
        raise UsageError("a switch needs Nodes= or Switches=")
    if not re.fullmatch("[0-9]{1,10}", speed := fields.get("linkspeed", "0")):
        raise UsageError(f"LinkSpeed must be a whole number, not {speed[:40]!r}")
    # scontrol prints 1 where the file has none.
    return _Switch(line, nodes, below, 0 if speed == "1" and "level" in fields else int(speed))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments. A backslash at its end continues a line."""
    whole, first = "", 0
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first = first if whole else number
        whole += line.partition("#")[0].rstrip()
        if whole.endswith("\\"):
            whole = whole[:-1]
        elif whole:
            yield first, whole
            whole = ""


def _fields(line: str) -> dict[str, str]:
    fields, at = {}, 0
    while line[at:].strip():
        if not (found := _FIELD.match(line, at)):
            if line.split()[0].lower() == "include":
                raise UsageError(
                    "Include is not followed; use what `scontrol show topology` prints"
                )
            raise UsageError(f"expected Key=value, not {line[at:].strip()[:40]!r}")
        key, at = found[1].lower(), found.end()
        if key == "ringname":
            raise UsageError("rings are not read; name one as ring:8, or write a link table")
        if key in fields or key not in _KEYS | _PRINTED_KEYS:
            raise UsageError(
                f"the key {found[1][:40]!r} is {'repeated' if key in fields else 'unknown'}"
            )
        fields[key] = found[2].strip('"')
    return fields


def expand(hostlist: str) -> list[str]:
    """The names of a list such as "tux[0-3,12],rack[1-2]n[01-08]", each once."""
    if not re.fullmatch(r"(?:[^\[\]]++|\[[^\[\]]*+\])*+", hostlist):
        raise UsageError(f"the brackets of {hostlist[:40]!r} do not match")
    names: list[str] = []
    for pattern in re.findall(r"(?:[^\[,\s]++|\[[^\]]*+\])++", hostlist):
        some = [""]
        for place, part in enumerate(re.split(r"[\[\]]", pattern)):
            room = (MAX_RANKS - len(names)) // len(some)
            endings = _numbers(part, room) if place % 2 else [part]
            some = [start + ending for start in some for ending in endings]
        names += some
    return list(dict.fromkeys(names))


def _numbers(ranges: str, most: int) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", each)
        if not found or (last := int(found[2] or found[1])) < (first := int(found[1])):
            raise UsageError(f"expected a range such as 0-3 in brackets, not {each[:40]!r}")
        if len(numbers) + last - first >= most:
            raise UsageError(f"a list has more than the limit of {MAX_RANKS:,} names")
        numbers += (str(number).zfill(len(found[1])) for number in range(first, last + 1))
    return numbers


FORMATS = (Format("Slurm's topology.conf", matches=is_conf, topology_with_options=read_topology),)
