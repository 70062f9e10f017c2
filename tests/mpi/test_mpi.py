"""Programs for mpi4py, on plait.mpi."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import run_isolated, run_python

pytestmark = pytest.mark.processes

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = Path(__file__).parents[2] / "examples"
MPIEXEC = f"{Path(sys.executable).with_name('mpiexec')} -launcher fork"


def replaced(ranks, *arguments, **environment):
    options = "-n", str(ranks), "--replace", "mpi4py"
    return run_python("-m", "plait", "run", *options, *arguments, **environment)


def test_the_results_are_mpichs():
    program = PROGRAMS / "results.py"
    expected = run_isolated(f"{MPIEXEC} -n 3 {sys.executable} {program}").splitlines()
    finished = replaced(3, program)
    assert finished.returncode == 0, finished.stderr
    assert [line.removeprefix("[0] ") for line in finished.stdout.splitlines()] == expected
    assert expected[-1].startswith("above_the_module")


def test_mistakes_and_deaths_raise_with_names():
    finished = replaced(3, "--keep-going", PROGRAMS / "faults.py")
    expected = ["[0] survivors [0, 1]", "[1] survivors [0, 1]"]
    assert sorted(finished.stdout.splitlines()) == expected, finished.stderr


WITHOUT_MPI4PY = """
import sys
sys.path[:] = [sys.argv[2] if entry == sys.argv[1] else entry for entry in sys.path]
import mpi4py
mpi4py.rc(initialize=False)
from mpi4py import MPI
assert mpi4py.__spec__.origin is None and not MPI.Is_initialized()
MPI.Init()
try:
    import mpi4py.futures
except ImportError as error:
    print(MPI.COMM_WORLD.allreduce(1), error)
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    MPI.COMM_WORLD.Abort(7)
import time; time.sleep(100)
"""


def test_it_needs_no_mpi4py_and_abort_ends_the_job(tmp_path):
    import mpi4py

    packages = Path(mpi4py.__file__).parents[1]
    (others := tmp_path / "others").mkdir()
    for package in packages.iterdir():
        if not package.name.startswith("mpi4py"):
            (others / package.name).symlink_to(package)
    (program := tmp_path / "program.py").write_text(WITHOUT_MPI4PY)
    finished = replaced(2, program, packages, others)
    assert finished.returncode == 7 and "rank 1 called Abort(7)" in finished.stderr, finished
    assert finished.stdout.count("2 mpi4py.futures is mpi4py's own") == 2


def test_the_module_replaces_mpi4py_under_another_launcher(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import sys\nfrom mpi4py import MPI\n"
        "print([MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1), sys.argv[1:]], end='')\n"
        "MPI.Finalize()"
    )
    output = run_isolated(f"{MPIEXEC} -n 2 {sys.executable} -m plait.mpi {program} -x")
    assert output == "['plait', 2, ['-x']]" * 2


def test_the_task_farm_outlives_workers():
    finished = replaced(4, "--keep-going", EXAMPLES / "task_farm.py", "--kill", "1", "3")
    assert "2262 primes below 20000" in finished.stdout, finished
    assert sorted(re.findall(r"lost worker (\d)", finished.stdout)) == ["1", "3"]


def test_the_halo_exchange_gives_what_one_array_does():
    plate = np.zeros((50, 50))
    plate[0] = 100
    for _ in range(200):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] = around / 4
    finished = replaced(4, EXAMPLES / "halo_exchange.py")
    assert finished.stdout == f"[0] mean temperature {plate[1:-1, 1:-1].mean():.9f}\n", finished
