"""PLAIT_REPLACE=gloo puts plait in Gloo's place, and without it torch is as it was."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support.commands import run_python
from support.job import Job

import _plait_torch

pytestmark = pytest.mark.processes


def described(group):
    dist.all_reduce(x := torch.ones(1), group=group)
    if dist.get_backend(group) == "gloo":  # torch refuses other names
        dist.monitored_barrier(group)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    devices = sorted(device.type for device in group._device_types)
    # Torch 2.13 leaves Gloo's own group without a name, if any plugin is registered.
    names = [
        name.replace("undefined", "gloo") for name in (group.name(), group._get_backend_name())
    ]
    return int(x), dist.get_backend(group), dist.get_backend_config(group), *names, devices


def groups_under(replace, backend, **environment):
    """How each way to make a group describes itself, and whether it is plait's."""

    def work(_):
        os.environ.update({"PLAIT_REPLACE": replace, "GLOO_SOCKET_IFNAME": "lo"} | environment)
        _plait_torch.register()
        dist.init_process_group(backend)
        mesh = dist.init_device_mesh("cpu", (1, 2))
        made = [dist.new_group(backend=name) for name in (None, "gloo", "GLOO", "cpu:gloo")]
        groups = [dist.group.WORLD, *made, *mesh.get_all_groups()]
        return list(map(described, groups)), {getattr(g, "is_plait", False) for g in groups}

    with Job(2, start="fork", join=False) as job:
        return job.run(work)[0]


@pytest.mark.parametrize("backend", [None, "gloo", "cpu:gloo"])
def test_every_group_is_plaits_and_keeps_its_name(backend):
    on_gloo, on_plait = groups_under("", backend), groups_under(" Gloo ", backend)
    assert (on_gloo[1], on_plait[1]) == ({False}, {True})
    assert on_plait[0] == on_gloo[0]


def test_gloos_interface_counts():
    with pytest.raises(AssertionError, match="nowhere0"):
        groups_under("gloo", "gloo", GLOO_SOCKET_IFNAME="nowhere0")
    assert groups_under("gloo", "gloo", GLOO_SOCKET_IFNAME="nowhere0,lo")[1]
    assert groups_under("gloo", "gloo", GLOO_SOCKET_IFNAME="nowhere0", PLAIT_INTERFACE="lo")[1]


@pytest.mark.parametrize("count", [3, 300_000])
def test_a_receive_may_be_longer_or_of_bytes_as_with_gloo(count):
    def work(_, replace):
        os.environ.update(PLAIT_REPLACE=replace, GLOO_SOCKET_IFNAME="lo")
        _plait_torch.register()
        dist.init_process_group("gloo")
        sent, longer = torch.arange(float(count)), torch.full([count + 2], -1.0)
        raw = torch.zeros(4 * count, dtype=torch.uint8)
        refused = [torch.zeros(count - 1), torch.zeros(count, dtype=torch.int32)] if replace else []
        if dist.get_rank() == 1:
            return [dist.send(sent, 0) for _ in [longer, raw, *refused]]
        dist.recv(longer, 1), dist.recv(raw, 1)
        assert longer.tolist() == [*range(count), -1, -1] and raw.view(sent.dtype).equal(sent)
        for buffer in refused:
            with pytest.raises(RuntimeError, match="mismatch"):
                dist.recv(buffer, 1)
        return None

    for replace in ("", "gloo"):
        with Job(2, start="fork", join=False) as job:
            job.run(work, replace)


def test_a_mixed_group_works_on_either_release():
    def work(_):
        import torch.testing._internal.distributed.fake_pg

        os.environ.update(PLAIT_REPLACE="gloo", GLOO_SOCKET_IFNAME="lo")
        _plait_torch.register()
        with warnings.catch_warnings(record=True) as seen:
            dist.init_process_group("cpu:gloo,cuda:fake")
        dist.all_reduce(x := torch.ones(1))
        warned = any("only from torch 2.14" in str(each.message) for each in seen)
        return int(x), getattr(dist.group.WORLD, "is_plait", False), warned

    takes_over = _plait_torch.patches.has_python_backends()
    with Job(2, start="fork", join=False) as job:
        assert job.run(work) == [(2, takes_over, not takes_over)] * 2


UNCHANGED = """
import os, sys, torch, torch.distributed as dist

def contents():
    modules = [m for name, m in sys.modules.items() if name.startswith(("torch.dis", "torch.nn"))]
    owners = modules + [v for m in modules for v in vars(m).values() if isinstance(v, type)]
    return {
        (owner.__name__, name): (value, getattr(value, "__code__", None))
        for owner in owners for name, value in vars(owner).items() if callable(value)
    }

before = contents()
import _plait_torch
_plait_torch.register()
print([key for key, value in contents().items() if before.get(key, value) != value])
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__, "plait" in sys.modules)
"""


def test_without_the_switch_nothing_of_torchs_is_replaced():
    ran = run_python("-c", UNCHANGED, TORCH_DEVICE_BACKEND_AUTOLOAD="0", GLOO_SOCKET_IFNAME="lo")
    assert ran.stdout.splitlines()[0] == "[]", ran.stderr
    assert ran.stdout.splitlines()[-1] == "ProcessGroupGloo False"


SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.ones(1))
print(dist.get_backend(), int(x))
"""


@pytest.mark.exhaustive  # tests/installed.py runs that too
def test_plait_run_takes_the_switch(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "plait", "run", "--replace"
    ran = run_python(*command, "gloo", script, PLAIT_LOG="info", patience=90)
    assert sorted(ran.stdout.splitlines()) == ["[0] gloo 2", "[1] gloo 2"], ran.stderr
    assert ran.stderr.count("in Gloo's place") == 2
    assert "cannot replace 'glue': expected gloo" in run_python(*command, "glue", script).stderr
    unloaded = run_python(*command, "gloo", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in unloaded.stderr


def test_a_misspelt_value_is_an_error(monkeypatch):
    monkeypatch.setenv("PLAIT_REPLACE", "gloo,glue")
    with pytest.raises(ValueError, match="PLAIT_REPLACE: cannot replace 'gloo,glue'"):
        _plait_torch.register()
