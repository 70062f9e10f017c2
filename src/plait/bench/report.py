"""Rows as JSON, or as a table in nccl-tests' manner: every line that is not data starts with #."""

from __future__ import annotations

import statistics

import msgspec

from plait.bench.plan import Row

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
    cells = [str(row.bytes), str(row.count), row.dtype, row.operator or "none", row.algorithm]
    cells += [*map(_number, (row.time_us, row.p99_us, row.algbw, row.busbw)), str(row.wrong)]
    cells.append("-" if row.bound_share is None else f"{100 * row.bound_share:.0f}")
    for name in peers:
        if (peer := row.against.get(name)) is None:
            cells += ["-", "-"]
        else:
            cells += ["WRONG" if peer.wrong else _number(peer.time_us), _number(peer.ratio)]
    return cells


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
            ratios = [(peer.ratio, row.op, row.bytes) for row, peer in timed if peer.ratio]
            mean, (worst, op, size) = statistics.geometric_mean(r[0] for r in ratios), min(ratios)
            lines.append(
                f"# Speed against {timed[0][1].library}: {mean:.2f}x (geometric mean), "
                f"{worst:.2f}x at worst ({op}, {size} B)"
            )
    return lines
