"""The limit copies as much as the manual says that a collective must move."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from plait.bench import limit
from plait.bench.plan import COLLECTIVES

PAGE = (Path(__file__).parents[2] / "docs" / "bench.md").read_text(encoding="utf-8")
AT_FIVE_RANKS = {"n": 1, "P n": 5, "(P\N{MINUS SIGN}1) n": 4}


@pytest.mark.parametrize("op", [op for op in COLLECTIVES if op != "barrier"])
def test_the_ranks_copy_the_manuals_traffic(op, monkeypatch):
    [stated] = re.findall(rf"^\| {op} \| (.*n) \| (.*n) \|$", PAGE, re.MULTILINE)
    lengths = set()
    monkeypatch.setattr(limit.ctypes, "memmove", lambda target, source, n: lengths.add(n))
    rank = SimpleNamespace(size=5, barrier=lambda: None, share=lambda values: values[None])
    assert limit.measure_us(rank, op, 5 << 20) > 0
    [length] = lengths
    assert 5 * 2 * length == sum(AT_FIVE_RANKS[each] for each in stated) * (5 << 20)
