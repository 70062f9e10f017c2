import json
import subprocess
import sys

import pytest

import plait
from plait.launch import addresses
from plait.launch.processes import Processes
from plait.utils import interfaces

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "PMI_SIZE")
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
PRELUDE = """
import json, os, numpy as np, plait
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def total(**options):
    try:
        with plait.init(**options) as g:
            return int(g.allreduce(np.array([g.rank + 1]))[0])
    except plait.Error as error:
        return f"{type(error).__name__}: {error}"
"""


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def answers(code, size, environments):
    with Processes(size) as job:
        for variables in environments:
            job.start([sys.executable, "-c", PRELUDE + code], variables, stdout=subprocess.PIPE)
        outputs = [process.communicate(timeout=60)[0] for process in job.started]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_alone_is_a_group_of_one():
    with plait.init() as g:
        assert (g.rank, g.size) == (0, 1)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2", **MASTER}, "RANK is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "2", "WORLD_SIZE": "2", **MASTER}, "RANK='2'"),
        ({"RANK": "0", "WORLD_SIZE": "two", **MASTER}, "WORLD_SIZE='two'"),
        ({"RANK": "0", "WORLD_SIZE": "2", **MASTER, "MASTER_PORT": "70000"}, "MASTER_PORT"),
        ({"PMI_SIZE": "4"}, "PMI_RANK is not set"),
        ({"LSF_PM_TASKID": "1"}, "blaunch .* set RANK"),
        ({"PBS_TASKNUM": "2"}, "pbsdsh .* set RANK"),
        ({"PALS_RANKID": "0", "WORLD_SIZE": "1"}, "RANK is not set"),
    ],
)
def test_a_bad_environment(monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(plait.UsageError, match=complaint):
        plait.init()


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"interface": "nowhere0"}, {"store": 1}, {"rank": 0.5, "size": 1}]
)
def test_a_bad_argument(options):
    with pytest.raises(plait.UsageError, match=next(iter(options))):
        plait.init(**options)


def test_addresses():
    assert interfaces.address_of("lo") == addresses.route_to("127.0.0.1") == "127.0.0.1"
    assert addresses.resolve("some-name", 0, one_machine=True) == ["127.0.0.1"]


@pytest.mark.processes
def test_several_times_in_a_row_with_light_imports():
    code = """
import sys
sums = [total() for _ in range(3)]
heavy = {"torch", "subprocess", "multiprocessing", "cloudpickle", "msgspec"} & set(sys.modules)
print(json.dumps([sums, sorted(heavy)]))
"""
    assert answers(code, 3, [{}] * 3) == [[[6, 6, 6], []]] * 3


@pytest.mark.processes
def test_settings_must_agree():
    for answer in answers("print(json.dumps(total()))", 2, [{"PLAIT_SLICE_BYTES": "64"}, {}]):
        assert answer.startswith("MismatchError")
        assert "slice_bytes: 64 on rank 0" in answer


@pytest.mark.processes
def test_ctrl_c_ends_the_wait():
    code = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    total()
except KeyboardInterrupt:
    print('"interrupted"')
"""
    assert answers(code, 2, [{}]) == ["interrupted"]


@pytest.mark.processes
def test_torchs_stores(tmp_path):
    pytest.importorskip("torch")
    code = f"""
import torch.distributed as dist
dist.init_process_group("gloo")
sums = [total()]
tcp = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
for store in (dist.PrefixStore("p", tcp), dist.FileStore({str(tmp_path / "store")!r}, size)):
    sums += [total(store=store, rank=rank, size=size) for _ in range(2)]
print(json.dumps(sums))
"""
    assert answers(code, 2, [{"GLOO_SOCKET_IFNAME": "lo"}] * 2) == [[3] * 5] * 2
