"""A table with a row for each link, as spreadsheets save it. docs/files.md describes it."""

from __future__ import annotations

import csv
import io
import re

from plait.errors import UsageError
from plait.formats.format import Format
from plait.topology import Link, Topology
from plait.topology.parts import Node
from plait.topology.quantities import parse_bandwidth, parse_latency


def is_table(text: str) -> bool:
    return bool(re.search(r"(?im)^\W*from\W+to\W+bandwidth", text))


def read_topology(text: str, stem: str) -> Topology:
    links: dict[tuple[Node, Node], Link] = {}
    for row in csv.DictReader(io.StringIO(text)):
        a, b = (int(e) if e.isdecimal() else e for e in (row["from"], row["to"]))
        link = Link(parse_latency(row.get("latency") or "0 s"), parse_bandwidth(row["bandwidth"]))
        for pair in [(a, b)] if row.get("both_ways") == "no" else [(a, b), (b, a)]:
            if pair in links:
                raise UsageError(f"link {pair[0]}→{pair[1]} is given twice")
            links[pair] = link
    return Topology.of_links(links, name=stem)


FORMATS = (Format("a link table", matches=is_table, topology=read_topology),)
