"""Rows as Markdown tables: a line a collective, a column a size."""

from __future__ import annotations

from collections.abc import Iterable

from plait.bench.plan import Plan, Row
from plait.bench.report import by_arrays, closeness, speeds


def as_markdown(rows: list[Row], plan: Plan) -> str:
    parts = []
    for arrays, own in by_arrays(rows).items():
        notes = speeds("the fastest peer", [(row, row.against_the_fastest) for row in own])
        title = f"**{own[0].ranks} ranks, {arrays} arrays.**"
        parts += [" ".join([title, *(f"{note}." for note in notes + closeness(own))])]
        parts += [grid(own, plan)]
    return "\n\n".join(parts)


def grid(rows: list[Row], plan: Plan) -> str:
    found, sizes = {(row.op, row.count): row for row in rows}, sorted(set(plan.sizes))
    lines = [
        [op, *(_cell(found[op, plan.count(op, size, rows[0].ranks)]) for size in sizes)]
        for op in plan.ops
    ]
    return table(["", *map(size_name, sizes)], lines)


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (cell.replace("|", r"\|") for cell in cells)
        return "".join(f"| {cell} " if cell else "| " for cell in escaped) + "|"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, lines)])


def size_name(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes and nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def _duration(us: float) -> str:
    us = float(f"{us:.3g}")
    if us < 1000:
        return f"{round(us, 2):g} µs"
    return f"{us / 1e3:g} ms" if us < 1e6 else f"{us / 1e6:g} s"


def _cell(row: Row) -> str:
    if row.wrong_anywhere or row.time_us is None:
        return "WRONG"
    times = _duration(row.time_us)
    if row.limit_us:
        times += f"; limit {_duration(row.limit_us)}"
    return f"{ratio:.2f} ({times})" if (ratio := row.against_the_fastest) else times
