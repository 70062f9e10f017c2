"""The table that `nvidia-smi topo -m` prints, as people paste it."""

from __future__ import annotations

import itertools
import re

from plait import logs
from plait.errors import UsageError
from plait.formats.format import Format
from plait.topology import Topology
from plait.topology.widths import FAR, MAX_RANKS, Pair, Switch, Widths

WIRINGS = ("switch", "mesh")

_MOST_NVLINKS = 18  # of any GPU so far
_CELL = r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC"
_ROW = re.compile(rf"\bGPU(\d{{1,9}})((?:[\s|,;]*(?:{_CELL}))+)")


def is_table(text: str) -> bool:
    return "GPU0" in text


def read_topology(text: str, stem: str, wiring: str = "") -> Topology:
    """An NVLink is a width of 1. `wiring` says whether they go to a switch or form a mesh."""
    cells = _cells(re.sub(r"\x1b?\[[0-9;]*m", "", text))
    size = len(cells)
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
            f"{stem}: assumed that each GPU has {width} NVLinks {meaning}. To say otherwise, "
            f"add :{other} to the file's name; :{wiring} confirms it."
        )
    limited = set(links) if wiring == "switch" else set()
    if FAR in Widths(size, links).hops_from([0]):
        logs.warn(f"{stem}: NVLinks do not join all GPUs; assumed a PCIe port of width 1 each.")
        limited, width = set(itertools.permutations(ranks, 2)) - set(links), 1
        links |= dict.fromkeys(limited, 1)
    switches = []
    for rank in sorted(ranks):
        own, others = frozenset([rank]), frozenset(b for b in ranks if (rank, b) in limited)
        if len(others) > 1:
            switches.append(Switch(f"the port of GPU {rank}, sending", own, others, width))
            switches.append(Switch(f"the port of GPU {rank}, receiving", others, own, width))
    return Widths(size, links, switches, name=stem).topology()


def _cells(text: str) -> list[list[str]]:
    """A row for each GPU, with a cell for each. Rows may be wrapped, and cells run together."""
    rows = [(int(found[1]), re.findall(_CELL, found[2])) for found in _ROW.finditer(text)]
    size = len(rows)
    if not 1 <= size <= MAX_RANKS:
        raise UsageError(f"expected the rows of 1 to {MAX_RANKS} GPUs, and found {size}")
    header = _ROW.split(text, maxsplit=1)[0]
    named = max(map(int, re.findall(r"GPU(\d{1,9})\b", header)), default=0)
    for expected, (number, row) in enumerate(rows):
        if number != expected:
            raise UsageError(f"expected the row of GPU{expected}, and found that of GPU{number}")
        if len(row) < size or [n for n, cell in enumerate(row) if cell == "X"] != [number]:
            raise UsageError(f"the row of GPU{number} needs {size} cells, with X in its own column")
    if named >= size:
        raise UsageError(f"the header names GPU{named}, but the rows end at GPU{size - 1}")
    return [row[:size] for _, row in rows]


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
