"""Rows as JSON, or as a table in nccl-tests' manner: every line that is not data starts with #."""

from __future__ import annotations

import statistics

import msgspec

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


def as_table(rows: list[Row], peers: list[str]) -> str:
    headings = [*_HEADINGS, *(h for p in peers for h in ((p, "(us)"), (f"{p}/plait", "")))]
    if len(peers) > 1:
        headings.append(("fastest/plait", ""))
    head = [list(line) for line in zip(*headings, strict=True)]
    body = [_cells(row, peers) for row in rows]
    widths = [max(map(len, column)) for column in zip(*head, *body, strict=True)]

    def line(mark: str, cells: list[str]) -> str:
        return "  ".join([mark, *map(str.rjust, cells, widths)]).rstrip()

    lines, op = [], ""
    for row, cells in zip(rows, body, strict=True):
        if row.op != op:
            op = row.op
            lines += [f"# {op}, {row.ranks} ranks", *(line("#", titles) for titles in head)]
        lines.append(line(" ", cells))
    return "\n".join([*lines, *_summary(rows, peers)])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _cells(row: Row, peers: list[str]) -> list[str]:
    cells = [str(row.bytes), str(row.count), row.dtype, row.operator or "none"]
    cells.append(printable(row.algorithm))
    cells += [*map(_number, (row.time_us, row.p99_us, row.algbw, row.busbw)), str(row.wrong)]
    cells.append("-" if row.bound_share is None else f"{100 * row.bound_share:.0f}")
    for name in peers:
        if (peer := row.against.get(name)) is None:
            cells += ["-", "-"]
        else:
            cells += ["WRONG" if peer.wrong else _number(peer.time_us), _number(peer.ratio)]
    if len(peers) > 1:
        cells.append(_number(_against_the_fastest(row)))
    return cells


def _against_the_fastest(row: Row) -> float | None:
    return min((peer.ratio for peer in row.against.values() if peer.ratio), default=None)


def _summary(rows: list[Row], peers: list[str]) -> list[str]:
    wrong = sum(row.wrong for row in rows)
    lines = [f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"]
    if not wrong and (speeds := [row.busbw or 0 for row in rows if row.bytes]):
        lines.append(f"# Avg bus bandwidth    : {statistics.fmean(speeds):.3f}")
    for name in peers:
        timed = [(row, row.against[name]) for row in rows if name in row.against]
        if not timed:
            lines.append(f"# {name} does not offer these calls")
        elif peer_wrong := sum(peer.wrong for _, peer in timed):
            lines.append(f"# {name} gave {peer_wrong} wrong values: FAILED")
        elif not wrong:
            lines.append(_speed(timed[0][1].library, [(row, peer.ratio) for row, peer in timed]))
    if len(peers) > 1 and any(map(_against_the_fastest, rows)) and not wrong:
        lines.append(_speed("the fastest", [(row, _against_the_fastest(row)) for row in rows]))
    return lines


def _speed(rival: str, cells: list[tuple[Row, float | None]]) -> str:
    ratios = [(ratio, row.op, row.bytes) for row, ratio in cells if ratio]
    mean, (worst, op, size) = statistics.geometric_mean(r[0] for r in ratios), min(ratios)
    return (
        f"# Speed against {rival}: {mean:.2f}x (geometric mean), "
        f"{worst:.2f}x at worst ({op}, {size} B)"
    )
