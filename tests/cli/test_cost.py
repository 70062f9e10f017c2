"""`plait calibrate`, `explain` and `show`."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from support.commands import run_python

from plait.cli import main

ROOT = Path(__file__).parents[2]
RING = ROOT / "tests" / "formats" / "saved" / "schedule-1.json"


def printed_by(*arguments, **environment):
    finished = run_python("-m", "plait", *arguments, patience=90, **environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.exhaustive  # the manual's commands calibrate too
@pytest.mark.processes
def test_from_calibrating_to_measuring(tmp_path):
    path, picture = tmp_path / "here.json", tmp_path / "prices.png"
    printed = printed_by("calibrate", "-o", path, "--json", PLAIT_TOPOLOGY=str(path))
    assert json.loads(printed) == json.loads(path.read_text())
    assert "within a host: shared memory" in printed_by("show", path)
    options = ["--bytes", "2K", "--topology", path, "--measure", "--plot", picture, "--json"]
    answer = json.loads(printed_by("explain", "broadcast", "--root", "1", *options))
    assert answer["chosen"] == answer["candidates"][0]["name"] and picture.stat().st_size
    assert all(c["predicted_us"] > 0 < c["measured_us"] for c in answer["candidates"])
    [row] = json.loads(
        printed_by("bench", "-b", "1M", "-e", "1M", "--json", PLAIT_TOPOLOGY=str(path))
    )
    assert row["bound_share"] == pytest.approx(row["bound_us"] / row["time_us"])


@pytest.mark.processes
def test_a_schedules_file_is_named_by_its_stem(tmp_path):
    (other := tmp_path / "$x_$.json").write_text(RING.read_text())
    options = ["-n", "4", "--schedule", RING, other, "--plot", tmp_path / "p.svg", "--json"]
    answer = json.loads(printed_by("explain", "allreduce", "--bytes", "8", "--measure", *options))
    prices = {each["name"]: each["predicted_us"] for each in answer["candidates"]}
    assert prices["schedule-1"] == prices["$x_$"] == prices["ring"]
    [row] = json.loads(printed_by("bench", "-n", "4", "-e", "8", "--algorithm", RING, "--json"))
    assert (row["algorithm"], row["wrong"]) == ("schedule-1", 0)


def test_show_prints_each_step_and_draws(plait, tmp_path):
    lines = plait("show ring --op allgather -n 3 --plot r.png")
    assert "rank 2\n   0  input[0] → output[2], rank 0\n   1  rank 1 → output[1], rank 0 (" in lines
    assert (tmp_path / "r.png").stat().st_size
    shown = plait(f"show {RING} --topology ring:4 --json")
    assert (shown["rounds"], shown["chunks_by_link"]["link 3→0"]) == (6, 6)
    assert "link 0→1: 239 MB/s" in plait("show dgx1 --plot t.png")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain allreduc", "choose from allreduce"),
        ("explain allreduce --bytes lots", "not a size"),
        ("explain allreduce --topology nowhere.json", "no such file"),
        ("explain allreduce --topology dgx1 -n 4", "8 ranks, not 4"),
        (f"explain allgather -n 4 --schedule {RING}", "cannot run allgather"),
        ("show spiral", "choose from direct"),
        ("show nowhere.json", "No such file"),
        ("calibrate -o no/such/folder.json", "cannot write"),
    ],
)
def test_a_mistake_is_status_2_without_a_traceback(arguments, words, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["plait", *shlex.split(arguments)])
    with pytest.raises(SystemExit) as ended:
        main()
    printed = capfd.readouterr()
    assert (ended.value.code, printed.out) == (2, "")
    assert words in printed.err and "Traceback" not in printed.err


def test_the_predictions_are_the_models():
    page = (ROOT / "docs" / "predictions.md").read_text(encoding="utf-8")
    assert run_python(ROOT / "benchmarks" / "predictions.py", patience=90).stdout == page


def test_explain_prices_shared_arrays(plait):
    call = "explain alltoall --bytes 8M --topology host:4"
    ordinary, shared = plait(f"{call} --json"), plait(f"{call} --json --shared")
    assert shared["chosen"] == ordinary["chosen"]
    assert shared["candidates"][0]["copy_us"] < ordinary["candidates"][0]["copy_us"]
    assert "shared arrays" in plait(f"{call} --shared")
