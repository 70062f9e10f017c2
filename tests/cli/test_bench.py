import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from plait.bench import jobs, report
from plait.bench.plan import COLLECTIVES, Row
from plait.cli import main

pytestmark = pytest.mark.processes
PLAIT = [sys.executable, "-m", "plait"]
SHORT = ["-b", "8", "-e", "32K", "-f", "4096", "--iters", "3"]


def plait(*arguments):
    done = subprocess.run([*PLAIT, *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def status_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["plait", "bench", *arguments])
    with pytest.raises(SystemExit) as caught:
        main()
    return caught.value.code


def test_every_collective():
    rows = json.loads(plait("bench", "all", "-n", "3", "--json", *SHORT))
    assert list(dict.fromkeys(row["op"] for row in rows)) == list(COLLECTIVES)
    assert all(row["wrong"] == 0 and row["algorithm"] and row["time_us"] > 0 for row in rows)
    assert [row["bytes"] for row in rows if row["op"] == "allgather"] == [12, 32772]
    assert rows[0]["busbw"] == pytest.approx(rows[0]["algbw"] * 4 / 3)


def test_it_joins_a_launchers_job():
    lines = plait("run", "-n", "3", "-m", "plait", "bench", "--algorithm", "ring", *SHORT)
    assert {line[:3] for line in lines.splitlines()} == {"[0]"}
    assert "allreduce, 3 ranks" in lines
    assert lines.count(" ring ") == 2


def test_against_mpi_with_a_plot(tmp_path):
    pytest.importorskip("mpi4py")
    pytest.importorskip("matplotlib")
    table = plait("bench", "all", "--against", "mpi", "--plot", str(tmp_path / "a.svg"), *SHORT)
    assert "mpi/plait" in table
    assert "geometric mean" in table
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_against_gloo(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(jobs, "_ROUNDS", 1)
    assert status_of(monkeypatch, "all", "--against", "gloo", "--json", *SHORT) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {row["op"] for row in rows if "gloo" not in row["against"]} == {"scan"}


def test_against_the_folder_of_an_mpi(tmp_path):
    (folder := tmp_path / "my mpi").symlink_to(Path(sys.prefix))
    options = ["--sizes", "4K,8", "--iters", "3", "--rounds", "1", "--json"]
    rows = json.loads(plait("bench", "--against", f"{folder},mpi", *options))
    assert [row["bytes"] for row in rows] == [8, 4096]
    assert all(
        row["against"]["my mpi"]["ratio"] > 0 < row["against"]["mpi"]["ratio"] for row in rows
    )


def test_through_torch():
    rows = json.loads(plait("bench", "all", "--torch", "--json", *SHORT))
    assert {row["op"] for row in rows} == set(COLLECTIVES) - {"scan"}
    assert all(row["wrong"] == 0 and row["algorithm"].startswith("torch") for row in rows)


def test_each_row_is_set_against_its_fastest_peer():
    def timed(size, *times):
        row = Row("allreduce", size, size // 4, "float32", "sum", 2, "ring", wrong=0)
        return [replace(row, time_us=time, p99_us=time) for time in times]

    rows = [
        jobs.combine({"plait": timed(8, 1, 50, 1), "a": timed(8, 2), "b": timed(8, 3)}),
        jobs.combine({"plait": timed(16, 1), "a": timed(16, 9), "b": timed(16, 8)}),
    ]
    lines = report.as_table(rows, ["a", "b"]).splitlines()
    assert [line.split()[-1] for line in lines if line[0] != "#"] == ["2.00", "8.00"]
    assert "the fastest: 4.00x (geometric mean), 2.00x at worst (allreduce, 8 B)" in lines[-1]


def test_a_wrong_result_is_status_1(monkeypatch, capsys):
    row = Row("allreduce", 8, 2, "float32", "sum", 2, "ring", wrong=2)
    monkeypatch.setattr(jobs, "compare", lambda *_: [row])
    assert status_of(monkeypatch) == 1
    assert "2 FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("allreduc", "unknown collective"),
        ("-b lots", "not a size"),
        ("-b 2K -e 1K", "above"),
        ("--sizes 8,,16", "not a size"),
        ("--sizes 8 -e 1K", "takes no -b"),
        ("--torch scan", "no scan"),
        ("--torch -d uint16", "does not take uint16"),
        ("--torch --algorithm ring", "cannot name an algorithm"),
        ("--against ./nowhere", "no bin/mpiexec"),
        ("--against mpi,./mpi", "named mpi too"),
        ("--op band", "does not take float32"),
        ("--against nccl", "unknown library"),
        ("--algorithm nonesuch -e 8", "nonesuch"),
    ],
)
def test_mistakes(monkeypatch, capsys, arguments, complaint):
    assert status_of(monkeypatch, *arguments.split()) == 2
    assert complaint in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert status_of(monkeypatch, "--plot", "a.png") == 2
    assert 'pip install ".[plot]"' in capsys.readouterr().err
