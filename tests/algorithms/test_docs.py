"""What docs/algorithms.md shows is what the code does."""

import re
from pathlib import Path

import pytest

from plait.algorithms import find, names
from plait.errors import ScheduleError
from plait.schedule import Builder, Schedule, verify
from plait.schedule.collectives import COLLECTIVES

PAGE = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text(encoding="utf-8")


def test_the_broken_example_fails_as_shown():
    variables = {"Builder": Builder}
    example = re.search(r"def two_rounds.*?\n\n\n", PAGE, re.DOTALL)[0]
    exec(example.replace("*p.others(), ", ""), variables)
    with pytest.raises(ScheduleError) as caught:
        verify(Schedule.build(variables["two_rounds"], "allreduce", 4))
    assert f"`{caught.value}`" in PAGE


def test_the_table_lists_every_built_in_as_declared():
    rows = re.findall(r"^\| (\w+) \| `(\w+)` \|.*\|(.*)\|$", PAGE, re.MULTILINE)
    assert [row[:2] for row in rows] == [(c, name) for c in COLLECTIVES for name in names(c)]
    for collective, name, notes in rows:
        algorithm = find(collective, name)
        assert ("uneven" in notes) == algorithm.uneven
        assert ("rounds once" in notes) == (algorithm.rounds_once and not algorithm.writes_once)
