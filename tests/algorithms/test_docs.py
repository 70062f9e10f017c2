"""What docs/algorithms.md shows is what the code does."""

import re
from pathlib import Path

import pytest

from plait.algorithms import find, names
from plait.errors import ScheduleError
from plait.schedule import Builder, Schedule
from plait.schedule.collectives import COLLECTIVES

PAGE = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text(encoding="utf-8")


def block(language):
    return re.search(rf"```{language}\n(.*?)\n```", PAGE, re.DOTALL)[1]


def test_the_example_is_proved():
    variables = {}
    exec(block("python"), variables)
    assert variables["schedule"].proof.rounds_once


def test_the_pipelined_example_runs_ahead():
    variables = {"Builder": Builder}
    exec(re.search(r"def there_and_back.*?(?=\n```)", PAGE, re.DOTALL)[0], variables)
    assert Schedule.build(variables["there_and_back"], "allreduce", 4).proof.pipeline.span == 6


def test_the_broken_example_fails_as_shown():
    with pytest.raises(ScheduleError) as caught:
        exec(block("python").replace("*p.others(), ", ""), {})
    assert str(caught.value) == block("text")


def test_the_table_lists_every_built_in_as_declared():
    rows = re.findall(r"^\| (\w+) \| `(\w+)` \|.*\|(.*)\|$", PAGE, re.MULTILINE)
    assert [row[:2] for row in rows] == [(c, name) for c in COLLECTIVES for name in names(c)]
    for collective, name, notes in rows:
        algorithm = find(collective, name)
        assert ("uneven" in notes) == algorithm.uneven
        assert ("rounds once" in notes) == (algorithm.rounds_once and not algorithm.writes_once)
