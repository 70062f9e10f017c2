"""A schedule of very many steps is saved with its programs deflated."""

import base64
import json
import zlib

import pytest
from support.forests import forest

from plait.errors import UsageError
from plait.formats import load_schedule, save_schedule, schedule_file


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule_file, "_DEFLATED_FROM_STEPS", 10)
    save_schedule(forest("allgather", 4), path := tmp_path / "large.json")
    return path


def test_it_comes_back_as_it_was(saved):
    assert json.loads(saved.read_text())["version"] == 2
    assert load_schedule(saved).programs == forest("allgather", 4).programs


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (b"not deflated", "rank 2 is damaged"),
        (zlib.compress(b'{"phases": [[[]]]}')[:-5], "rank 2 is cut short"),
        (zlib.compress(b'{"phases": [[' + b"[]," * 10**6 + b"[]]]}"), "too much work"),
    ],
    ids=["damaged", "short", "dense"],
)
def test_a_bad_program_is_refused(saved, program, words):
    content = json.loads(saved.read_text())
    content["programs"][2] = base64.b64encode(program).decode()
    saved.write_text(json.dumps(content))
    with pytest.raises(UsageError, match=words):
        load_schedule(saved)
