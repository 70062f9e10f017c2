import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from plait.bench import jobs, markdown, report
from plait.bench.plan import COLLECTIVES, Plan, Row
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


@pytest.mark.exhaustive  # the manual has that command
def test_against_mpi_with_a_plot(tmp_path):
    pytest.importorskip("mpi4py")
    pytest.importorskip("matplotlib")
    options = ["--against", "mpi", "--rounds", "1", "--plot", str(tmp_path / "a.svg")]
    table = plait("bench", "all", *options, *SHORT)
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


SPY = """
import atexit, os, sys
if "plait.bench.worker" in sys.orig_argv:
    import plait
    real, made = plait.empty, []
    plait.empty = lambda *what: made.append(what) or real(*what)
    def note():
        with open(os.path.dirname(__file__) + "/ranks.txt", "a") as file:
            print(sys.orig_argv[-2], bool(made), os.environ["GLIBC_TUNABLES"], file=file)
    atexit.register(note)
"""


def test_both_kinds_of_array_meet_the_same_peer_and_all_get_one_allocator(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    options = ["--arrays", "ordinary,shared", "--against", "mpi", "--rounds", "1", "--limit"]
    options += ["--sizes", "8,1M", "--iters", "2", "--json", "--plot", str(tmp_path / "a.svg")]
    rows = json.loads(plait("bench", "alltoall", *options))
    assert [row["arrays"] for row in rows] == ["ordinary", "ordinary", "shared", "shared"]
    assert [bool(row["limit_us"]) for row in rows] == [False, True, False, True]
    assert rows[1]["against"]["mpi"]["time_us"] == rows[3]["against"]["mpi"]["time_us"]
    ranks = [line.split() for line in (tmp_path / "ranks.txt").read_text().splitlines()]
    assert [each[:2] for each in ranks[::2]] == [
        ["plait", "False"],
        ["plait", "True"],
        ["mpi", "False"],
    ]
    assert all(re.fullmatch("glibc.malloc.mmap_max=0:.*hugetlb=0", each[2]) for each in ranks)


def test_every_collective_has_a_limit_on_shared_arrays_with_threads(monkeypatch):
    monkeypatch.setenv("PLAIT_THREADS", "2")
    options = ["--arrays", "shared", "--limit", "--sizes", "1M", "--iters", "1", "--json"]
    rows = json.loads(plait("bench", "all", "-n", "3", *options))
    assert {row["op"] for row in rows if not row["limit_us"]} == {"barrier"}


def test_libraries_take_turns_collective_by_collective(monkeypatch):
    turns = []
    monkeypatch.setattr(
        jobs, "take_turn", lambda name, _, plan, ranks: turns.append((name, *plan.ops)) or []
    )
    plan = Plan(["allreduce", "alltoall"], [8, 16, 32, 64, 128, 256])
    jobs.compare(plan, ["shared"], 2, {"mpi": None}, 2, lambda _: None)
    assert turns == 2 * [(name, op) for op in plan.ops for name in ("plait", "mpi")]


def test_markdown_has_a_column_for_each_size_that_was_asked_for():
    def timed(size, time, limit=None):
        row = Row("allgather", size, size // 4, "float32", "sum", 4, "ring", wrong=0)
        return replace(row, time_us=time, p99_us=time, limit_us=limit)

    own = [timed(16, 0.5), *(timed(1 << 20, 2500, limit) for limit in (999.9, 1, 5000))]
    rows = jobs.set_against(own, {"mpi": [timed(16, 4), timed(1 << 20, 5000)]})
    title, _, *table = markdown.as_markdown(rows, Plan(["allgather"], [1 << 20, 8])).splitlines()
    assert table == [
        "| | 8 B | 1 MiB |",
        "|---|---|---|",
        "| allgather | 8.00 (0.5 µs) | 2.00 (2.5 ms; limit 1 ms) |",
    ]
    assert "4.00x (geometric mean)" in title
    assert "2.00x from 1 MiB. Time over the limit: 2.50x" in title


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
        ("--arrays pinned", "choose from ordinary, shared"),
        ("--json --markdown", "choose one"),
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
