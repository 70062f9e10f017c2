"""Whole programs: PyTorch's own suite, the workloads of the benchmarks, and the example."""

import contextlib
import functools
import io
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.cases import EVERY_CASE
from support.commands import run_python
from support.job import Job

from _plait_torch.patches import has_python_backends

ROOT = Path(__file__).parents[2]
WORKLOADS = ROOT / "benchmarks" / "torch_workloads.py"
PATIENCE = 400

pytestmark = [pytest.mark.processes, pytest.mark.timeout(PATIENCE + 10)]


def torchrun(ranks, *program):
    placement = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    finished = run_python("-m", "torch.distributed.run", *placement, *program, patience=PATIENCE)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


# It is long, so each release of torch gets one way, unless PLAIT_TEST_EVERY_CASE is set.
WAYS = ["plait", "gloo"] if EVERY_CASE else ["gloo" if has_python_backends() else "plait"]


@pytest.mark.parametrize("name", WAYS)
def test_torchs_own_suite(name):
    """These are the 119 tests that Gloo passes on a CPU, and the 4 that it fails."""
    suite = Path(__file__).with_name("upstream_suite.py")
    # What the suite imports before it forks, its ranks need not.
    warm = ["--import", "plait.torch.backend.creation", "--import", "support.warm"]
    finished = run_python(
        suite,
        "--backend",
        name,
        *warm,
        "--profiler",
        "-v",
        patience=PATIENCE,
        PLAIT_REPLACE="gloo" if name == "gloo" else "",
    )
    assert "\n123 passed, 0 failed" in finished.stdout, finished.stdout + finished.stderr


def forked(ranks, script, *arguments, returns=0):
    """Much quicker than torchrun, under which every rank imports torch anew."""
    runpy.run_path(str(script))  # for its imports

    def work(_):
        torch.set_num_threads(1)
        sys.argv = [str(script), *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert runpy.run_path(str(script))["main"]() == returns
        return output.getvalue()

    with Job(ranks, start="fork", join=False) as job:
        return "".join(job.run(work, patience=PATIENCE))


@pytest.mark.parametrize(
    ("size", "start"), [(2, torchrun), pytest.param(4, forked, marks=pytest.mark.exhaustive)]
)
def test_workloads_match_one_process(size, start):
    output = start(size, WORKLOADS, "--backend", "plait", "--steps", "1")
    assert [json.loads(line)["ok"] for line in output.splitlines()] == [True] * 12


def test_the_workloads_that_two_ranks_make_trivial():
    names = "pipeline,moe_all_to_all,subgroup,p2p_ring,object_collectives"
    output = forked(4, WORKLOADS, "--backend", "plait", "--steps", "1", "--only", names)
    assert [json.loads(line)["ok"] for line in output.splitlines()] == [True] * 5


@pytest.mark.parametrize(
    "start",
    [functools.partial(forked, returns=None), pytest.param(torchrun, marks=pytest.mark.exhaustive)],
    ids=["forked", "torchrun"],
)
def test_a_split_model_gives_the_tokens_of_one_process(start):
    example = ROOT / "examples" / "generate_on_two_ranks.py"
    output = start(2, example, "--tokens", "12", "--repeats", "1")
    assert "tokens a second" in output and "one process gives the same tokens" in output
