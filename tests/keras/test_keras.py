"""Keras picks its backend once, and is slow to import, so each gets one process that forks."""

from pathlib import Path

import pytest
from support.commands import run_python

HERE = Path(__file__).parent


@pytest.mark.processes
@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_adasum_in_keras(backend, tmp_path):
    own = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    own["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # LLVM's passes only, not the graph's
    finished = run_python(HERE / "alone.py", HERE / "checks.py", tmp_path, patience=380, **own)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.splitlines()[-1] == "passed a_dead_rank_is_named"
