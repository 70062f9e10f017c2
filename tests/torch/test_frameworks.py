"""The scripts in examples/frameworks, unchanged, give the same numbers on Gloo and on plait.

PLAIT_TEST_FRAMEWORKS=all adds those whose packages are not among the tests': see DEVELOPERS.md.
"""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.commands import run_isolated
from support.job import Job

import _plait_torch
from plait.torch.backend.backend import Backend

SCRIPTS = Path(__file__).parents[2] / "examples" / "frameworks"
ANNOUNCEMENT = "in Gloo's place"

pytestmark = [pytest.mark.processes, pytest.mark.timeout(300)]


def results_in(output):
    (line,) = set(re.findall(r"result:((?: -?\d[-+\d.e]*)+)", output))  # Ray repeats it
    return [float(word) for word in line.split()]


def forked(name, replace, *arguments):
    """The result and plait's number of calls, on two ranks that need not import anything."""

    def work(_):
        torch.set_num_threads(1)
        os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", PLAIT_REPLACE=replace)
        _plait_torch.register()  # as `import torch` does
        made, make = [], Backend.__init__
        Backend.__init__ = lambda self, *args, **kwargs: (
            made.append(self) or make(self, *args, **kwargs)
        )
        sys.argv = [str(SCRIPTS / name), *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(sys.argv[0], run_name="__main__")
        return output.getvalue(), sum(each._get_sequence_number_for_group() for each in made)

    with Job(2, start="fork", join=False) as job:
        output, calls = job.run(work, patience=200)[0]
    return results_in(output), calls


def assert_same_numbers(name, *arguments):
    runpy.run_path(str(SCRIPTS / name))  # for its imports
    on_gloo, calls = forked(name, "", *arguments)
    assert calls == 0 and len(on_gloo) >= 2
    on_plait, calls = forked(name, "gloo", *arguments)
    assert calls > 5
    assert on_plait == on_gloo  # two ranks' sums have one order


def test_lightning_accelerate_trainer_and_tp_plan(tmp_path):
    """In one test, so that one worker imports them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    for name in ("lightning", "accelerate", "trainer"):
        assert_same_numbers(f"with_{name}.py")
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    with Job(1, start="fork", join=False) as job:  # this process must start no threads
        config = LlamaConfig(**sizes, num_attention_heads=4)
        job.run(lambda _: LlamaForCausalLM(config).save_pretrained(tmp_path))
    assert_same_numbers("with_tp_plan.py", "--model", str(tmp_path), "--tokens=6", "--repeats=1")


if os.environ.get("PLAIT_TEST_FRAMEWORKS") == "all":
    TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"

    @pytest.mark.parametrize(
        "command",
        [f"{TORCHRUN} {SCRIPTS}/with_deepspeed.py", f"{SCRIPTS}/with_ray_train.py"],
        ids=["deepspeed", "ray_train"],
    )
    def test_the_larger_frameworks(command, tmp_path):
        (tmp_path / "ray_bootstrap_config.yaml").touch()  # or Ray asks which cloud it is in
        on_gloo, on_plait = (
            run_isolated(
                f"""
                export HOME={tmp_path} RAY_TMPDIR=$(mktemp -d) RAY_USAGE_STATS_ENABLED=0
                export DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo PLAIT_LOG=info
                trap 'rm -rf $RAY_TMPDIR' EXIT
                PLAIT_REPLACE={replace} {sys.executable} {command} 2>&1
                """,
                patience=140,
            )
            for replace in ("", "gloo")
        )
        assert ANNOUNCEMENT in on_plait and ANNOUNCEMENT not in on_gloo
        assert results_in(on_plait) == results_in(on_gloo)

    def test_torchft_goes_on_after_a_death():
        output = run_isolated(f"{sys.executable} {SCRIPTS}/with_torchft.py", patience=140)
        first, second = re.findall(r"2 replicas, weights (\S+)", output)
        assert first == second and float(first) == pytest.approx(3, abs=0.5)
