"""What the README and the manual show is what the code does."""

import ast
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import run_isolated, run_python

import plait
from plait import _engine
from plait.runtime import settings

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def block(page, language, number=0):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)\n```", text, re.DOTALL)[number]


@pytest.mark.processes
def test_the_readmes_program(tmp_path):
    (program := tmp_path / "hello.py").write_text(block("README.md", "python"))
    finished = run_python("-m", "plait", "run", "-n", "4", program)
    assert sorted(finished.stdout.splitlines()) == [f"[{rank}] [6. 6. 6.]" for rank in range(4)]


@pytest.mark.processes
def test_the_programs_on_shared_arrays(tmp_path):
    parts = [block("docs/shared-arrays.md", "python", number) for number in (0, 1)]
    (program := tmp_path / "shared.py").write_text("\n".join([*parts, "print(table.sum())"]))
    printed = sorted(run_python("-m", "plait", "run", "-n", "2", program).stdout.splitlines())
    assert printed == ["[0] 3.0 True", "[0] 64000.0", "[1] 3.0 True", "[1] 64000.0"]


@pytest.mark.processes
@pytest.mark.parametrize("number", [0, 1])
def test_getting_started(tmp_path, monkeypatch, number):
    command, *shown = block("docs/index.md", "text", number).splitlines()
    monkeypatch.chdir(tmp_path)
    Path(command.split()[-1]).write_text(block("docs/index.md", "python", number))
    assert sorted(run_python("-m", *command.split()[1:]).stdout.splitlines()) == shown


BESIDE_MPI = """
import numpy as np, plait, json, sys
from mpi4py import MPI
comm, g = MPI.COMM_WORLD, plait.init()
sent, got = [[1, 3], [2, 2]][g.rank], [[1, 2], [3, 2]][g.rank]
for pair in json.load(open(sys.argv[1])):
    ends = []
    for call in pair:
        x = np.arange(3.0 + g.rank if "=counts" in pair[1] else 4.0) + 10 * g.rank
        length = 7 if "=counts" in pair[1] else sum(got) if "=got" in pair[1] else 4
        length = 2 if "scatter" in pair[1] else 8 if "gather(x, o" in pair[1] else length
        y, counts = np.zeros(8 if "g.gather" in pair[1] else length), [3, 4]
        exec(call)
        ends.append([x.tolist(), y.tolist()])
    assert ends[0] == ends[1], (pair, ends)
    print("agreed")
"""


@pytest.mark.processes
def test_the_calls_that_replace_mpi4pys_give_its_results(tmp_path):
    page = (ROOT / "docs" / "moving.md").read_text(encoding="utf-8")
    pairs = re.findall(
        r"^\| `(comm\..*\(.*[xy].*)` \| `(g\.(?!send|recv|split).*)` \|$", page, re.M
    )
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    (tmp_path / "both.py").write_text(BESIDE_MPI)
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = f"{mpiexec} -launcher fork -n 2 {sys.executable} both.py pairs.json"
    assert run_isolated(f"cd {tmp_path}; {command}").count("agreed") == 2 * len(pairs) == 26


def test_the_errors_page_quotes_real_messages():
    files = [*ROOT.glob("src/plait/**/*.py"), *ROOT.glob("native/**/*.[ch]pp")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    page = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    quoted = re.findall("`(.*?)`", "".join(cells))
    assert len(quoted) > 20 and [words for words in quoted if words not in source] == []


def test_the_mismatch_reads_as_shown(launch):
    def work(g):
        with pytest.raises(plait.MismatchError) as caught:
            g.allreduce(np.ones(4, "int32" if g.rank == 1 else "float32"))
        return str(caught.value)

    assert launch(3).run(work) == [block("docs/faults.md", "text")] * 3


def test_the_table_of_settings_is_the_codes():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    for setting in settings.TABLE:
        default = getattr(settings.Settings(), setting.name)
        shown = "none" if default in ("", ()) else f"`{default}`"
        assert f"| `{setting.name}` | `{setting.variable}` | {shown} | {setting.help} |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^:)#]+)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        text = (page.parent / path).read_text(encoding="utf-8", errors="ignore")
        headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub("[`.,]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_the_manual_includes_every_example():
    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    included = re.findall(r'^--8<-- "(.*)"$', page, re.MULTILINE)
    assert {ROOT / name for name in included} == set(ROOT.glob("examples/**/*.py"))


def test_each_plot_shows_todays_table():
    plots = list(runpy.run_path(ROOT / "benchmarks" / "plots.py")["plots"]())
    assert {plot.path for plot in plots} == set(ROOT.glob("docs/plots/*")) != set()
    stale = [plot.path.name for plot in plots if plot.digest not in plot.path.read_text("utf-8")]
    assert stale == [], "run benchmarks/plots.py"


def test_the_engines_stub_has_the_engines_names():
    def declared(body):
        return {
            n.target.id if isinstance(n, ast.AnnAssign) else getattr(n, "name", "_") for n in body
        }

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = ast.parse(Path(plait.__file__).with_name("_engine.pyi").read_text())
    assert public(declared(stub.body)) == public(dir(_engine))
    for node in stub.body:
        if isinstance(node, ast.ClassDef):
            assert public(declared(node.body)) == public(dir(getattr(_engine, node.name)))
