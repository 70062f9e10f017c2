"""benchmarks/measure.py writes the data, and the manual's figures are those of the data."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
STALE = "run benchmarks/publish.py"


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = "measure", "measurements", "publish", "results"
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for script in ROOT.glob("benchmarks/*.py"):  # their names are too common to keep
        if getattr(sys.modules.get(script.stem), "__file__", None) == str(script):
            del sys.modules[script.stem]


@pytest.mark.parametrize("page", ["docs/speed.md", "README.md"])
def test_the_page_shows_the_data(scripts, page):
    pages, _ = scripts.publish.contents(scripts.results.FOLDER, scripts.publish.FEATURED)
    text = (ROOT / page).read_text(encoding="utf-8")
    assert scripts.publish.filled(page, text, pages[page]) == text, STALE


def test_the_plots_show_the_data(scripts):
    _, charts = scripts.publish.contents(scripts.results.FOLDER, scripts.publish.FEATURED)
    plots = {path.stem: path.read_text(encoding="utf-8") for path in ROOT.glob("docs/plots/*")}
    assert set(plots) == set(charts), STALE
    assert [name for name in charts if charts[name].digest not in plots[name]] == [], STALE


def test_the_page_names_every_measurement(scripts):
    page = (ROOT / "docs" / "speed.md").read_text(encoding="utf-8")
    assert [name for name in scripts.measurements.MEASUREMENTS if f"`{name}`" not in page] == []


def test_a_ratio_is_against_each_cells_fastest_peer(scripts, tmp_path):
    cells = [
        {"op": "allreduce", "bytes": 8, "time_us": 1, "peers": {"MPICH 5": 8, "Open MPI 5": 9}},
        {
            "op": "alltoall",
            "bytes": 1 << 20,
            "time_us": 4,
            "peers": {"MPICH 5": 5, "Open MPI 5": 2},
        },
    ]
    for name, records in ("one", cells), ("other", cells[:1]):
        header = {"processor": name, "cores": 2, "virtual": False, "versions": {"plait": "1"}}
        scripts.results.save(tmp_path / name / "tcp.json", header, records)
    pages, charts = scripts.publish.contents(tmp_path, "one")
    speed, headline = pages["docs/speed.md"], pages["README.md"]["headline"]
    assert "|2 ranks, TCP|The fastest of MPICH, Open MPI|2.00|0.50|" in headline
    assert "|2 ranks, TCP|2.00|0.50|1/2|0.50|alltoall, 1 MiB|" in speed["against_mpi"]
    assert speed["machine"].endswith("on 2 cores of other. 2 ranks, TCP: 8.00.")
    assert speed["adasum"] == "Not measured: `adasum`." and list(charts) == ["cells"]


def test_a_file_of_another_format_is_refused(scripts, tmp_path):
    scripts.results.save(tmp_path / "one" / "tcp.json", {"format": 2}, [])
    with pytest.raises(SystemExit, match=r"tcp\.json has format 2, not 1"):
        scripts.results.load(tmp_path)


@pytest.mark.processes
def test_a_failed_measurement_does_not_stop_the_next(scripts, tmp_path, monkeypatch, capsys):
    emit = "PYTHONPATH=benchmarks python -c 'import harness; harness.emit(seconds=1/3); exit({})'"
    measurement, step = scripts.measurements.Measurement, scripts.measurements.Step
    planned = {
        "failing": measurement(1, [step(emit.format(3))]),
        "endless": measurement(-0.999, [step("sleep 1000")]),  # its patience is 0.18 s
        "working": measurement(1, [step(emit.format(0), labels={"loss": 1})]),
    }
    monkeypatch.setattr(scripts.measure, "MEASUREMENTS", planned)
    monkeypatch.setattr(scripts.results, "FOLDER", tmp_path)
    monkeypatch.setattr("sys.argv", ["measure.py"])
    assert scripts.measure.main() == 1
    said = capsys.readouterr().out
    assert "failing: FAILED: it ended with status 3" in said
    assert "endless: FAILED: it was still running" in said
    [path] = tmp_path.glob("*/*")
    content = json.loads(path.read_text())
    assert path.name == "working.json" and content["commands"] == [emit.format(0)]
    assert content["records"] == [{"loss": 1, "seconds": 0.3333}]
