"""The table that `nvidia-smi topo -m` prints, as people paste it.

GPUs without an NVLink between them relay through others. If NVLinks do not join them all, each also
has a PCIe port of width 1.
"""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from plait.errors import UsageError
from plait.formats.format import Format
from plait.topology import Topology
from plait.topology.printable import printable
from plait.topology.widths import FAR, MAX_RANKS, Pair, Switch, Widths
from plait.utils import logs

WIRINGS = ("switch", "mesh")

_MOST_NVLINKS = 18  # of any GPU so far
_CELL = r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC"
_GAP = r"""[\s|,;*`"'>\u200b]*+"""
_ROW = re.compile(rf"GPU(\d{{1,9}})((?:{_GAP}(?:{_CELL}))++)")
_HEADER = re.compile(rf"GPU0(?:{_GAP}GPU(\d{{1,9}}))++")
# The table of `topo -p2p` begins in the same way, and goes on with one of these.
_P2P_CELL = re.compile(rf"{_GAP}(?:OK|[CGT]?NS|U|DR)\b")
# Colours, HTML's tags and spaces, and the tabs and line ends of a quoted string.
_DECORATION = re.compile(
    r"(?:[\x1b\u241b\ufffd]|\^\[|\\(?:x1b|u001b|033|e))?\[[0-9;]*m"
    r"|</?[a-zA-Z][^<>\n]{0,200}>|&(?:nbsp|gt|#\d+);|\\[tnr]"
)


class _Row(NamedTuple):
    number: int
    cells: list[str]
    start: int
    end: int


def is_table(text: str) -> bool:
    return "GPU0" in text


def read_topology(text: str, stem: str, wiring: str = "") -> Topology:
    """An NVLink is a width of 1. `wiring` says whether they go to a switch or form a mesh."""
    cells = _only_table(_DECORATION.sub(" ", text))
    size, shown = len(cells), printable(stem)
    links = _nvlinks(cells)
    ranks = frozenset(range(size))
    is_uniform = len(links) == size * (size - 1) and len(set(links.values())) == 1
    if wiring == "switch" and not is_uniform:
        raise UsageError("on an NVSwitch all pairs of GPUs show the same NV#, and here they do not")
    width = max(links.values(), default=1)
    if is_uniform and size > 2 and not wiring:
        wiring, other = WIRINGS if width * (size - 1) > _MOST_NVLINKS else WIRINGS[::-1]
        meaning = "to an NVSwitch" if wiring == "switch" else "to each other GPU, as a mesh"
        logs.warn(
            f"{shown}: assumed that each GPU has {width} NVLinks {meaning}. To say otherwise, "
            f"add :{other} to the file's name; :{wiring} confirms it."
        )
    limited = set(links) if wiring == "switch" else set()
    if FAR in Widths(size, links).hops_from([0]):
        logs.warn(f"{shown}: NVLinks do not join all GPUs; assumed a PCIe port of width 1 each.")
        limited, width = set(itertools.permutations(ranks, 2)) - set(links), 1
        links |= dict.fromkeys(limited, 1)
    switches = []
    for rank in sorted(ranks):
        own, others = frozenset([rank]), frozenset(b for b in ranks if (rank, b) in limited)
        if len(others) > 1:
            switches.append(Switch(f"the port of GPU {rank}, sending", own, others, width))
            switches.append(Switch(f"the port of GPU {rank}, receiving", others, own, width))
    return Widths(size, links, switches, name=stem).topology()


def _only_table(text: str) -> list[list[str]]:
    """A row for each GPU, with a cell for each. Any other text may stand around the table."""
    tables = _tables(text)
    if not tables:
        raise UsageError("expected the row of GPU0 that `nvidia-smi topo -m` prints")
    first = _cells(tables[0], text[: tables[0][0].start])
    for before, rows in itertools.pairwise(tables):
        if _cells(rows, text[before[-1].end : rows[0].start]) != first:
            one, other = (text.count("\n", 0, each[0].start) + 1 for each in (tables[0], rows))
            raise UsageError(f"the tables at line {one} and line {other} differ; keep one of them")
    return first


def _tables(text: str) -> list[list[_Row]]:
    """Rows may be wrapped, and cells run together."""
    tables: list[list[_Row]] = []
    for found in _ROW.finditer(text):
        row = _Row(int(found[1]), re.findall(_CELL, found[2]), *found.span())
        is_lone = len(row.cells) == 1
        if is_lone and (row.number or row.cells != ["X"] or _P2P_CELL.match(text, row.end)):
            continue  # a sentence, or another table
        if row.number == 0 or not tables:
            tables.append([])
        tables[-1].append(row)
    return tables


def _cells(rows: list[_Row], text_before: str) -> list[list[str]]:
    size = len(rows)
    if size > MAX_RANKS:
        raise UsageError(f"expected the rows of 1 to {MAX_RANKS} GPUs, and found {size}")
    for expected, (number, cells, _, _) in enumerate(rows):
        if number != expected:
            raise UsageError(f"expected the row of GPU{expected}, and found that of GPU{number}")
        own = [column for column, cell in enumerate(cells[:size]) if cell == "X"]
        if len(cells) < size or own != [number]:
            raise UsageError(f"the row of GPU{number} needs {size} cells, with X in its own column")
    if (named := int(["0", *_HEADER.findall(text_before)][-1])) >= size:
        raise UsageError(f"the header names GPU{named}, but the rows end at GPU{size - 1}")
    for row in rows:
        if any(cell.startswith("NV") for cell in row.cells[size:]):
            raise UsageError(f"GPU{row.number} has NVLinks to a GPU whose row is missing")
    return [row.cells[:size] for row in rows]


def _nvlinks(cells: list[list[str]]) -> dict[Pair, int]:
    links = {}
    for low, high in itertools.combinations(range(len(cells)), 2):
        above, below = cells[low][high], cells[high][low]
        # The last column may have run into the CPU affinity, as NV12 and 0-31 do in NV120-31.
        has_run_on = high == len(cells) - 1 and above.startswith(below) and len(cells) > 1
        if above != below and not has_run_on and "NV" in above + below:
            raise UsageError(f"GPU{low} has {above} to GPU{high}, which has {below} to it")
        if below.startswith("NV"):
            if not 1 <= len(below[2:].lstrip("0")) <= 2:
                raise UsageError(f"GPU{high} has {below[:20]} to GPU{low}; expected NV1 to NV99")
            links[low, high] = links[high, low] = int(below[2:])
    return links


TABLE = Format("nvidia-smi's table", matches=is_table, topology=read_topology)
FORMATS = (TABLE,)
