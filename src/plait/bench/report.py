"""Rows as JSON, or as a table in nccl-tests' manner: every line that is not data starts with #."""

from __future__ import annotations

import statistics

import msgspec

from plait.bench.limit import SMALLEST_BYTES
from plait.bench.plan import Row
from plait.topology.printable import printable

_HEADINGS = (
    ("size", "(B)"),
    ("count", "(elements)"),
    ("type", ""),
    ("redop", ""),
    ("algorithm", ""),
    ("time", "(us)"),
    ("p99", "(us)"),
    ("algbw", "(GB/s)"),
    ("busbw", "(GB/s)"),
    ("#wrong", ""),
    ("bound", "(%)"),
)


def as_json(rows: list[Row]) -> str:
    return msgspec.json.format(msgspec.json.encode(rows)).decode()


def by_arrays(rows: list[Row]) -> dict[str, list[Row]]:
    kinds = dict.fromkeys(row.arrays for row in rows)
    return {kind: [row for row in rows if row.arrays == kind] for kind in kinds}


def as_table(rows: list[Row], peers: list[str]) -> str:
    return "\n".join(_table(own, peers) for own in by_arrays(rows).values())


def _table(rows: list[Row], peers: list[str]) -> str:
    with_limit = any(row.limit_us for row in rows)
    headings = [*_HEADINGS, *[("limit", "(us)")] * with_limit]
    headings += [h for p in peers for h in ((p, "(us)"), (f"{p}/plait", ""))]
    if len(peers) > 1:
        headings.append(("fastest/plait", ""))
    head = [list(line) for line in zip(*headings, strict=True)]
    body = [_cells(row, peers, with_limit) for row in rows]
    widths = [max(map(len, column)) for column in zip(*head, *body, strict=True)]

    def line(mark: str, cells: list[str]) -> str:
        return "  ".join([mark, *map(str.rjust, cells, widths)]).rstrip()

    lines, op = [], ""
    for row, cells in zip(rows, body, strict=True):
        if row.op != op:
            op = row.op
            way = printable(f", by {row.network}" if row.network else "")
            lines.append(f"# {op}, {row.ranks} ranks, {row.arrays} arrays{way}")
            lines += [line("#", titles) for titles in head]
        lines.append(line(" ", cells))
    return "\n".join([*lines, *_summary(rows, peers)])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _cells(row: Row, peers: list[str], with_limit: bool) -> list[str]:
    cells = [str(row.bytes), str(row.count), row.dtype, row.operator or "none"]
    cells.append(printable(row.algorithm))
    cells += [*map(_number, (row.time_us, row.p99_us, row.algbw, row.busbw)), str(row.wrong)]
    cells.append("-" if row.bound_share is None else f"{100 * row.bound_share:.0f}")
    if with_limit:
        cells.append(_number(row.limit_us))
    for name in peers:
        if (peer := row.against.get(name)) is None:
            cells += ["-", "-"]
        else:
            cells += ["WRONG" if peer.wrong else _number(peer.time_us), _number(peer.ratio)]
    if len(peers) > 1:
        cells.append(_number(row.against_the_fastest))
    return cells


def _summary(rows: list[Row], peers: list[str]) -> list[str]:
    wrong = sum(row.wrong for row in rows)
    lines = [f"Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"]
    if not wrong and (rates := [row.busbw or 0 for row in rows if row.bytes]):
        lines.append(f"Avg bus bandwidth    : {statistics.fmean(rates):.3f}")
    lines += closeness(rows)
    for name in peers:
        timed = [(row, row.against[name]) for row in rows if name in row.against]
        if not timed:
            lines.append(f"{name} does not offer these calls")
        elif peer_wrong := sum(peer.wrong for _, peer in timed):
            lines.append(f"{name} gave {peer_wrong} wrong values: FAILED")
        else:
            lines += speeds(timed[0][1].library, [(row, peer.ratio) for row, peer in timed])
    if len(peers) > 1:
        lines += speeds("the fastest", [(row, row.against_the_fastest) for row in rows])
    return [f"# {line}" for line in lines]


def speeds(rival: str, cells: list[tuple[Row, float | None]]) -> list[str]:
    """A line that sums up the rows' ratios, unless there are none or a result was wrong."""
    ratios = [(ratio, row.op, row.bytes) for row, ratio in cells if ratio]
    if not ratios or any(row.wrong for row, _ in cells):
        return []
    mean, (worst, op, size) = statistics.geometric_mean(r[0] for r in ratios), min(ratios)
    line = (
        f"Speed against {rival}: {mean:.2f}x (geometric mean), "
        f"{worst:.2f}x at worst ({op}, {size} B)"
    )
    large = [ratio for ratio, _, size in ratios if size >= SMALLEST_BYTES]
    if 0 < len(large) < len(ratios):
        line += f", {statistics.geometric_mean(large):.2f}x from 1 MiB"
    return [line]


def over_the_limit(rows: list[Row]) -> float | None:
    ratios = [row.time_us / row.limit_us for row in rows if row.time_us and row.limit_us]
    return statistics.geometric_mean(ratios) if ratios else None


def closeness(rows: list[Row]) -> list[str]:
    ratio = over_the_limit(rows)
    return [f"Time over the limit: {ratio:.2f}x (geometric mean)"] if ratio else []
