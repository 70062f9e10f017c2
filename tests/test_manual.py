"""Runs every code block of the README and the manual.

A Python block that begins with `# NAME.py` is a file for the page's commands, and the tutorial's
files serve all pages. A page's other Python blocks are one program. A `console` block also shows
what its commands print, where `...` stands for anything.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
TUTORIAL = ROOT / "docs" / "index.md"

# These need a backend, a model or checks of their own.
RUN_ELSEWHERE = {
    ("keras.md", "python"): "keras/checks.py",
    ("autosharding.md", "python"): "torch/test_autosharding_models.py",
    ("files.md", "json"): "formats/test_files.py",
    ("files.md", "csv"): "formats/test_clusters.py",
}
INSTALL = "pip install . "  # the step `sources` of .ci/run builds from a clone


def blocks(page):
    return re.findall(r"^```(.*)\n((?s:.*?))^```$", page.read_text(encoding="utf-8"), re.MULTILINE)


def own_blocks(page, *languages):
    return [
        (language, text)
        for language, text in blocks(page)
        if language in languages and (page.name, language) not in RUN_ELSEWHERE
    ]


def file_name(text):
    return (named := re.match(r"# (\w+\.py)\n", text)) and named[1]


def program_of(page):
    return "".join(text for _, text in own_blocks(page, "python") if not file_name(text))


def commands_of(page):
    """Each with what it prints."""
    for language, text in own_blocks(page, "sh", "console"):
        if language == "console":
            yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
        else:
            yield from ((line, "...") for line in text.splitlines() if not line.startswith(INSTALL))


def by_rank(output):
    return "".join(sorted(output.splitlines(True), key=lambda line: re.findall(r"^\[\d+]", line)))


def pages(having):
    chosen = [page for page in PAGES if any(having(page))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages(blocks)
def test_no_block_is_left_out(page):
    for language, text in blocks(page):
        if test := RUN_ELSEWHERE.get((page.name, language)):
            assert f'"{page.name}"' in (ROOT / "tests" / test).read_text(encoding="utf-8")
        elif name := file_name(text):
            assert any(name in command.split() for command, _ in commands_of(page))
        else:
            assert language in ("python", "sh", "console")


@pages(program_of)
def test_the_pages_program(page, launch, tmp_path):
    program = program_of(page)

    def work(_):
        os.chdir(tmp_path)
        exec(compile(program, page.name, "exec"), {})

    launch(2 if ".init" in program else 1, start="fork", join=False).run(work, patience=100)


@pytest.mark.processes
@pages(commands_of)
def test_the_pages_commands(page, tmp_path):
    for _, text in own_blocks(TUTORIAL, "python") + own_blocks(page, "python"):
        if name := file_name(text):
            (tmp_path / name).write_text(text)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "docs" / "four-boxes.csv", tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for command, shown in commands_of(page):
        finished = subprocess.run(
            ["bash", "-c", command],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert finished.returncode == 0, finished
        printed = by_rank(finished.stdout)
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
