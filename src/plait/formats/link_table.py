"""A table with a row for each link, as spreadsheets save it. docs/files.md describes it.

Cells are parted by commas, semicolons, tabs or bars. A title, empty rows, a total, `#` comments,
further columns, any order of columns and decimal commas are all read. A missing latency is 0, and
nothing is taken off a bandwidth for packets' headers.
"""

from __future__ import annotations

import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from plait.errors import UsageError
from plait.formats.format import Format
from plait.topology import Link, Topology
from plait.topology.parts import MAX_LINKS, Node, both_ways, without_dead_ends
from plait.topology.printable import printable
from plait.topology.quantities import parse_bandwidth, parse_latency
from plait.utils import logs

_REQUIRED = ("from", "to", "bandwidth")
_COLUMNS = (*_REQUIRED, "latency", "both_ways")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # lines
_ANSWERS = dict.fromkeys(("", "yes", "y", "true", "1"), True)
_ANSWERS |= dict.fromkeys(("no", "n", "false", "0"), False)


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class _Column(NamedTuple):
    place: int
    unit: str
    """For cells that are bare numbers, from a heading such as "bandwidth (GB/s)"."""


def is_table(text: str) -> bool:
    return _find_header(text) is not None


def read_topology(text: str, stem: str) -> Topology:
    links: dict[tuple[Node, Node], Link] = {}
    lines: dict[tuple[Node, Node], int] = {}
    spellings: dict[str, str] = {}
    for line, row in _rows(text):
        try:
            for pair, link in _links(row, spellings).items():
                if pair in links:
                    raise UsageError(
                        f"line {lines[pair]} has the link {pair[0]}→{pair[1]} already. A row goes "
                        "both ways unless both_ways is no; give parallel cables as one, added up"
                    )
                links[pair], lines[pair] = link, line
        except UsageError as error:
            raise UsageError(f"line {line}: {error}") from None
        if len(links) > MAX_LINKS:
            raise UsageError(f"the table has more than the limit of {MAX_LINKS:,} links")
    if not links:
        raise UsageError("the table has no links below its header")
    topology = Topology.of_links(links, name=stem)
    useful = without_dead_ends(links)
    for pair in itertools.islice((pair for pair in links if pair not in useful), 1):
        what = f"{stem}: line {lines[pair]}: the link {pair[0]}→{pair[1]}"
        logs.warn(printable(f"{what} leads to no other rank. Is a switch's name misspelt?"))
    return topology


def _links(row: dict[str, str], spellings: dict[str, str]) -> dict[tuple[Node, Node], Link]:
    for name in (name for name in _REQUIRED if not row[name]):
        raise UsageError(f"the column {name!r} is empty")
    source, target = (_node(row[name], spellings) for name in ("from", "to"))
    if source == target:
        raise UsageError(f"the link joins {source} to itself")
    link = Link(parse_latency(row.get("latency") or "0"), parse_bandwidth(row["bandwidth"]))
    if not 1 <= link.bandwidth <= 1e100:
        raise UsageError(f"the bandwidth must be from 1 to 1e100 B/s, not {row['bandwidth']!r}")
    if (answer := row.get("both_ways", "").lower()) not in _ANSWERS:
        raise UsageError(f"both_ways must be yes or no, not {answer[:40]!r}")
    return both_ways({(source, target): link}) if _ANSWERS[answer] else {(source, target): link}


def _node(cell: str, spellings: dict[str, str]) -> Node:
    # A spreadsheet may give a whole number decimals or groups, or mark it as text.
    if found := re.fullmatch(r"""(?:'|="|\+)?([0-9]{1,9})(?:[.,]0{1,2}|\.0{4,})?"?""", cell):
        return int(found[1])
    is_number = re.fullmatch(r"[-+\u2212(]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?\)?", cell)
    if is_number and cell.count(".") != 3:  # a switch may be named by its address
        raise UsageError(f"{cell[:40]!r} is neither a rank, such as 12, nor a switch's name")
    if cell.startswith("#") and cell.isupper():
        raise UsageError(f"{cell[:40]!r} is a spreadsheet's error, not a rank or a switch")
    if (first := spellings.setdefault(cell.casefold(), cell)) != cell:
        raise UsageError(
            f"the switches {first!r} and {cell!r} differ only in case; spell them alike"
        )
    return cell


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by column."""
    header = _find_header(text)
    assert header is not None
    columns = _columns(header)
    # Where the comma marks decimals, spreadsheets part cells by something else.
    has_commas = header.delimiter == ";" or (header.delimiter != "," and re.search(r"\d,\d", text))
    lines = itertools.islice(io.StringIO(text, newline=None), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in map(_cleaned, reader):
            line = header.line + reader.line_num
            is_rule = not "".join(cells).strip("-:=` ")
            is_comment = bool(re.match(r"#(?![A-Z/0]+[!?]?$)", "".join(cells[:1])))
            if is_rule or is_comment or cells == header.cells:
                continue
            if any(cells[len(header.cells) :]):
                raise UsageError(f"line {line}: the row has more cells than the header")
            cells += [""] * len(header.cells)
            row = {name: _with_unit(cells[at], unit) for name, (at, unit) in columns.items()}
            if row["from"].lower() in ("total", "sum") and not row["to"]:
                continue
            for cell in (row["bandwidth"], row.get("latency", "")) if has_commas else ():
                if re.match(r"[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9.,])", cell):
                    raise UsageError(
                        f"line {line}: the point in {cell[:40]!r} may mark thousands or decimals; "
                        "leave it out, or write another number of decimals"
                    )
            yield line, row
    except csv.Error as error:
        raise UsageError(f"line {header.line + reader.line_num}: {error}") from None


def _with_unit(cell: str, unit: str) -> str:
    return f"{cell} {unit}" if unit and cell[-1:].isdigit() else cell


def _find_header(text: str) -> _Header | None:
    """The first line that has two of the required columns. A title may stand above it."""
    lines = itertools.islice(io.StringIO(text[: 1 << 16], newline=None), _HEADER_WITHIN)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS if '":' not in line else ():  # JSON has such keys too
            cells = _cleaned(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if len({_heading(cell)[0] for cell in cells}.intersection(_REQUIRED)) > 1:
                return _Header(number, delimiter, cells)
    return None


def _columns(header: _Header) -> dict[str, _Column]:
    """Other columns, such as notes, are left out unless they look like a slip."""
    columns: dict[str, _Column] = {}
    headings = list(map(_heading, header.cells))
    absent = set(_COLUMNS) - {name for name, _ in headings}
    for place, (name, unit) in enumerate(headings):
        if name in columns:
            raise UsageError(f"line {header.line}: the column {name!r} stands twice")
        if name in _COLUMNS:
            columns[name] = _Column(place, unit if name in ("bandwidth", "latency") else "")
        elif meant := _meant_by(name, absent):
            found = header.cells[place][:40]
            raise UsageError(f"line {header.line}: unknown column {found!r}; is it {meant!r}?")
    for name in (name for name in _REQUIRED if name not in columns):
        raise UsageError(f"line {header.line}: the table needs a column {name!r}")
    return columns


def _meant_by(name: str, absent: set[str]) -> str:
    if "both_ways" in absent and re.search("direct|duplex|one_?way", name):
        return "both_ways"
    longer = [each for each in sorted(absent) if len(each) > 4 and each in name]
    return "".join(longer[:1] or difflib.get_close_matches(name[:40], absent, 1, 0.75))


def _heading(cell: str) -> tuple[str, str]:
    """A column's name, and the unit in brackets after it."""
    name, unit = [*re.split(r"[(\[]", cell, maxsplit=1), ""][:2]
    name = "_".join(re.findall("[a-z0-9]+", name.lower()))
    return "both_ways" if name == "bothways" else name, unit.strip(")] ")


def _cleaned(cells: list[str]) -> list[str]:
    """Without the odd spaces and the invisible marks that pasting brings."""
    plain = (re.sub("[\u200b\u200e\u200f\u2060\ufeff\x1a]", "", cell) for cell in cells)
    return [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in plain]


FORMATS = (Format("a link table", matches=is_table, topology=read_topology),)
