"""Keras picks its backend once, and is slow to import, so each gets one process that forks."""

from pathlib import Path

import pytest
from support.commands import run_python

CHECKS = Path(__file__).with_name("checks.py")
BACKENDS = ["tensorflow", "jax", "torch"]
# Keras imports whatever is installed. Hiding the rest saves time, and shows that it is not needed.
OPTIONAL = [*BACKENDS, "matplotlib", "pandas", "sklearn"]
HIDING = """
import runpy, sys
sys.modules.update(dict.fromkeys({hidden}))
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.processes
@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", BACKENDS)
def test_adasum_in_keras(backend, tmp_path):
    own = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    program = HIDING.format(hidden=set(OPTIONAL) - {backend}, script=str(CHECKS))
    finished = run_python("-c", program, tmp_path, patience=380, **own)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.splitlines()[-1] == "passed a_dead_rank_is_named"
