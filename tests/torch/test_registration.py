"""Making groups, and living beside torch's own backends."""

import pytest
import torch
import torch.distributed as dist
from support.commands import run_python
from support.errors import raises
from support.job import reserved_port

import plait
import plait.torch


def summed(group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    return int(x)


def test_importing_torch_registers_plait_without_loading_it():
    script = "import sys, torch; print(torch.distributed.Backend.PLAIT, 'plait' in sys.modules)"
    assert run_python("-c", script).stdout.split() == ["plait", "False"]


def test_importing_plait_torch_registers_it_where_autoloading_is_off():
    script = "import plait.torch, torch; print(torch.distributed.Backend.PLAIT)"
    assert run_python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout == "plait\n"


@pytest.mark.parametrize("backend", ["plait", "cpu:plait"])
def test_every_init_method_one_after_another(ranks, backend, tmp_path):
    def work(_, port):
        place = {"rank": dist.get_rank(), "world_size": 2}
        sums = [summed()]
        for way in (
            {"init_method": f"tcp://127.0.0.1:{port}"},
            {"init_method": (tmp_path / "meeting").as_uri()},
            {"store": dist.FileStore(str(tmp_path / "store"), 2)},
        ):
            dist.destroy_process_group()
            dist.init_process_group(backend, **place, **way)
            dist.monitored_barrier()
            sums.append(summed(dist.new_group()))
        return sums

    with reserved_port() as port:
        assert ranks(2, backend).run(work, port) == [[2] * 4] * 2


def test_plait_beside_another_default_backend(ranks):
    def work(_):
        with raises(plait.UsageError, "gloo", 'new_group(backend="plait")'):
            plait.torch.group()
        dist.monitored_barrier()
        pair = dist.new_group([0, 2], backend="plait")
        sums = summed(), summed(pair) if dist.get_rank() != 1 else None
        dist.destroy_process_group()
        return sums

    assert ranks(3, "gloo").run(work) == [(3, 2), (3, None), (3, 2)]


def test_a_gloo_group_named_by_device_is_unchanged():
    script = """import torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())"""
    assert run_python("-c", script, GLOO_SOCKET_IFNAME="lo").stdout.split()[-1] == "gloo"


ENDS_ABRUPTLY = """
import gc, os, sys, torch, torch.distributed as dist
import plait.torch.backend.creation  # once, for all children
gc.freeze()  # or each child's exit would copy all the pages of torch
for turn, count in enumerate([1, 10, 10**6, 10**5]):
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            meeting = f"file://{sys.argv[1]}/{turn}"
            dist.init_process_group("plait", meeting, rank=rank, world_size=2)
            future = dist.all_reduce(torch.ones(count), async_op=True).get_future()
            if turn % 2:
                future.then(lambda done: done.value()[0].sum())
                dist.irecv(torch.ones(1)).get_future()
            sys.exit(0)
        children.append(child)
    print(*(os.waitpid(pid, 0)[1] for pid in children), flush=True)
"""


@pytest.mark.processes
def test_exiting_without_destroying_gives_status_zero(tmp_path):
    finished = run_python("-c", ENDS_ABRUPTLY, tmp_path, patience=90, OMP_NUM_THREADS="1")
    assert finished.stdout.split() == ["0"] * 8, finished.stderr


SPAWNS = """
import sys, torch, torch.distributed as dist

def work(rank, meeting):
    dist.init_process_group("plait", meeting, rank=rank, world_size=2)
    loader = torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="fork")
    for batch in loader:
        dist.all_reduce(batch)
        rank or print(int(batch))

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, [sys.argv[1]], 2, start_method=sys.argv[2])
"""


@pytest.mark.processes
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_spawned_ranks_with_forked_loaders(tmp_path, method):
    (script := tmp_path / "spawns.py").write_text(SPAWNS)
    finished = run_python(script, (tmp_path / "meeting").as_uri(), method, patience=90)
    assert (finished.stdout.split(), finished.returncode) == (["2", "4"], 0), finished.stderr
