"""Tries an installed plait as a new user would, in an empty folder and with no compiler.

python tests/installed.py bare    # with no extra
python tests/installed.py torch   # once torch is there
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLAIT = Path(sys.executable).with_name("plait")


def run(folder, *command, status=0, **variables):
    environment = os.environ | {"PATH": str(PLAIT.parent), "PYTHONPATH": "", **variables}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, (command, done.stdout, done.stderr)
    return done


def run_block(folder, page, name, *options, **variables):
    """Runs the page's program of that name. Returns its sorted output, and its log."""
    text = (ROOT / page).read_text(encoding="utf-8")
    Path(folder, name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", text, re.DOTALL)[1])
    done = run(folder, PLAIT, "run", *options, name, **variables)
    return sorted(done.stdout.splitlines()), done.stderr


def bare(folder):
    where = run(folder, sys.executable, "-c", "import plait; print(plait.__file__)").stdout
    assert where.startswith(sys.prefix), where
    bench = PLAIT, "bench", "-e", "1M", "-f", "32", "--json"
    for transport in "auto", "tcp":
        rows = json.loads(run(folder, *bench, PLAIT_TRANSPORT=transport).stdout)
        assert [row["wrong"] for row in rows] == [0] * 4
    printed, _ = run_block(folder, "README.md", "hello.py", "-n", "4")
    assert printed == [f"[{rank}] [6. 6. 6.]" for rank in range(4)]
    printed, _ = run_block(folder, "docs/index.md", "program.py", "--replace", "mpi4py")
    assert printed == ["[0] [0, 1]", "[1] [0, 1]"]
    for package, command in {
        "ortools": "synth allgather --topology ring:4",
        "matplotlib": "show ring --plot ring.png",
        "torch": "bench --against gloo",
        "mpi4py": "bench --against mpi",
    }.items():
        said = run(folder, PLAIT, *command.split(), status=2).stderr
        assert f"pip install {package}" in said and "Traceback" not in said, said


def torch(folder):
    options = "--replace", "gloo"
    printed, log = run_block(folder, "docs/index.md", "train.py", *options, PLAIT_LOG="info")
    assert printed == [f"[{rank}] tensor([2., 2.])" for rank in range(2)] and "plait" in log


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        {"bare": bare, "torch": torch}[sys.argv[1]](empty)
    print(f"the installed plait works: {sys.argv[1]}")
