"""The manual's programs for asyncio and JAX."""

import re
from pathlib import Path

import pytest
from support.commands import run_python

PAGE = (Path(__file__).parents[1] / "docs" / "interop.md").read_text(encoding="utf-8")
ASYNCIO, JAX = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

IMMUTABLE = """
half = jnp.ones(3, jnp.bfloat16)
for array in x, half:
    try:
        g.allreduce(array)
    except plait.UsageError as error:
        print("out=" in str(error))
print(g.allreduce(half, out=np.empty(3, half.dtype)), g.broadcast_object({"half": half})["half"])
"""

pytestmark = pytest.mark.processes


def printed(folder, program, ranks):
    (path := folder / "program.py").write_text(program)
    return sorted(run_python("-m", "plait", "run", "-n", str(ranks), path).stdout.splitlines())


def test_asyncio(tmp_path):
    assert printed(tmp_path, ASYNCIO, 3) == ["[0] 3", "[0] [45, 190]", "[1] 3", "[2] 3"]


def test_jax(tmp_path):
    lines = "3.000 1.000 (16,)", "True", "True", "[2 2 2] [1 1 1]"
    expected = [f"[{rank}] {line}" for rank in range(2) for line in lines]
    assert printed(tmp_path, JAX + IMMUTABLE, 2) == expected
