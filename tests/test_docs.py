"""The manual's tables, quotations and links are true. test_manual.py runs its code."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
from support.commands import run_isolated

import plait
from plait import _engine
from plait.runtime import settings

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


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
    assert run_isolated(f"cd {tmp_path}; {command}").count("agreed") == 2 * len(pairs) == 14


def test_the_errors_page_quotes_real_messages():
    files = [*ROOT.glob("src/plait/**/*.py"), *ROOT.glob("native/**/*.[ch]pp")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    page = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    quoted = re.findall("`(.*?)`", "".join(cells))
    assert len(quoted) > 20 and [words for words in quoted if words not in source] == []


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
            re.sub("[`.,:?]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_the_manual_lists_every_example():
    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    listed = re.findall(r"`(\w+\.py)`", page)
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("examples/**/*.py"))


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in pages}
    assert sum(words.values()) <= 22_000 and words["speed.md"] < 1_800


def test_the_design_pages_match_the_tree():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("native/**/*.[ch]pp")]
    code = "".join(path.read_text(encoding="utf-8") for path in sources)
    paths = "\n".join(map(str, [*sources, *ROOT.glob("tests/**/*.*"), *ROOT.glob("benchmarks/*")]))
    architecture, developers = (
        (ROOT / name).read_text(encoding="utf-8")
        for name in ("docs/architecture.md", "DEVELOPERS.md")
    )
    files = re.findall(r"`([\w/]+\.(?:py|[ch]pp))`", architecture + developers)
    assert [name for name in files if f"/{name}\n" not in paths + "\n"] == []
    classes = re.findall(r"`([A-Z][a-z]\w+)`", architecture)
    assert set(classes) - set(re.findall(r"(?:class|struct|using) (\w+)", code)) == set()
    folders = [*ROOT.glob("native/*/"), *ROOT.glob("src/plait/[!_]*/")]
    assert [each.name for each in folders if f"{each.name}`" not in developers] == []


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
