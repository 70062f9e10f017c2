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


def output_of(folder, page, number, ranks):
    text = (ROOT / page).read_text(encoding="utf-8")
    Path(folder, "job.py").write_text(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number])
    return sorted(run(folder, PLAIT, "run", "-n", str(ranks), "job.py").stdout.splitlines())


def bare(folder):
    where = run(folder, sys.executable, "-c", "import plait; print(plait.__file__)").stdout
    assert where.startswith(sys.prefix), where
    bench = PLAIT, "bench", "-e", "1M", "-f", "32", "--json"
    for transport in "auto", "tcp":
        rows = json.loads(run(folder, *bench, PLAIT_TRANSPORT=transport).stdout)
        assert [row["wrong"] for row in rows] == [0] * 4
    assert output_of(folder, "README.md", 0, 4) == [f"[{rank}] [6. 6. 6.]" for rank in range(4)]
    for package, command in {
        "ortools": "synth allgather --topology ring:4",
        "matplotlib": "show ring --plot ring.png",
        "torch": "bench --against gloo",
        "mpi4py": "bench --against mpi",
    }.items():
        said = run(folder, PLAIT, *command.split(), status=2).stderr
        assert f"pip install {package}" in said and "Traceback" not in said, said


def torch(folder):
    expected = [f"[{rank}] tensor([2., 2.])" for rank in range(2)]
    assert output_of(folder, "docs/index.md", 1, 2) == expected


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        {"bare": bare, "torch": torch}[sys.argv[1]](empty)
    print(f"the installed plait works: {sys.argv[1]}")
