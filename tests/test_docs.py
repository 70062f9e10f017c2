"""What the README and the manual show is what the code does."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from support.commands import run_python

import plait
from plait import _engine, settings

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def block(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)\n```", text, re.DOTALL)[1]


@pytest.mark.processes
def test_the_readmes_program(tmp_path):
    (program := tmp_path / "hello.py").write_text(block("README.md", "python"))
    finished = run_python("-m", "plait", "run", "-n", "4", program)
    assert sorted(finished.stdout.splitlines()) == [f"[{rank}] [6. 6. 6.]" for rank in range(4)]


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
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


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
