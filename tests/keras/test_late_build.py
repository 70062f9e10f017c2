from pathlib import Path

import pytest
from support.commands import run_python

HERE = Path(__file__).parent


@pytest.mark.processes
def test_a_gradient_of_values_that_building_replaces_is_dropped(tmp_path):
    own = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    finished = run_python(HERE / "alone.py", HERE / "late_build.py", patience=90, **own)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout == f"{[[4.0, 0.0]] * 2} {[[4.0, 1.0]] * 2}\n"
