"""A name from a file stays text, wherever it is shown."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from plait.algorithms import find
from plait.cost import explain
from plait.formats import load_topology, save_schedule

SAVED = Path(__file__).parents[1] / "formats" / "saved"
ACTIVE = "\x1b\x07\r\x7f\x9b\u202e\u2066\u2028"
NAME = f"é[/bold]$x^$<b>{ACTIVE}\nforged"
SHOWN = r"é[/bold]$x^$<b>\x1b\x07\r\x7f\x9b\u202e\u2066\u2028\nforged"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    shared = [{"name": NAME, "from": [0, 1], "to": [2, 3], "bandwidth": 1e6}]
    topology = {"format": "plait-topology", "version": 1, "ranks": 4, "name": NAME}
    (tmp_path / "t.json").write_text(json.dumps(topology | {"shared": shared}))
    (tmp_path / "field.json").write_text(json.dumps(topology | {NAME: 1}))
    schedule = json.loads((SAVED / "schedule-1-timetable.json").read_text())
    schedule["timetable"]["topology"] = NAME
    (tmp_path / "s.json").write_text(json.dumps(schedule))
    schedule["timetable"]["links"].pop()
    (tmp_path / "bad.json").write_text(json.dumps(schedule))


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("show t.json", 0),
        ("show field.json", 2),
        ("show ring -n 3 --topology t.json", 2),
        ("explain alltoall --topology t.json", 0),
        ("verify s.json", 0),
        ("verify bad.json", 1),
        ("synth allgather --topology t.json --chunks 4 --steps 2 --rounds 2", 1),
        ("reshard --shape 8 --mesh 4 --from S0 --to R --topology t.json", 0),
    ],
)
def test_in_the_terminal(plait, command, status):
    printed = plait(command, status)
    assert SHOWN in printed and not set(printed) & set(ACTIVE) and "\nforged" not in printed


def test_a_files_own_name(plait, tmp_path):
    (tmp_path / f"a{ACTIVE}.json").write_bytes((SAVED / "schedule-1.json").read_bytes())
    for command in ("show", "verify", "explain allreduce -n 4 --schedule"):
        printed = plait(f"{command} 'a{ACTIVE}.json'")
        assert r"a\x1b" in printed and not set(printed) & set(ACTIVE)


@pytest.mark.parametrize("command", ["show t.json", "explain alltoall --topology t.json"])
def test_json_keeps_the_value(plait, monkeypatch, command):
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda text, **how: loads(text, **how) if how else text)
    printed = plait(f"{command} --json")
    assert not set(printed) & set(ACTIVE) and repr(NAME)[1:-1] in repr(loads(printed))


@pytest.mark.parametrize(
    "command", ["show t.json", "show ring --topology t.json", "explain alltoall --topology t.json"]
)
def test_in_a_picture(plait, tmp_path, command):
    plait(f"{command} --plot a.svg")
    drawn = (tmp_path / "a.svg").read_bytes().decode()
    assert ElementTree.fromstring(drawn).tag.endswith("svg")
    assert "forged" in drawn and not set(drawn) & set(ACTIVE)


def test_in_an_explanation(tmp_path):
    shown = str(explain("alltoall", 1 << 20, load_topology(tmp_path / "t.json")))
    assert SHOWN in shown and not set(shown) & set(ACTIVE)


def test_in_a_benchmarks_table(plait, tmp_path):
    save_schedule(find("allreduce", "ring").schedule(2), path := tmp_path / "a\x1bb.json")
    assert r"a\x1bb" in plait(f"bench allreduce --sizes 8 --algorithm {path}")
