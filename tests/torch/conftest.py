import contextlib
import importlib
import os
from datetime import timedelta

import pytest
import torch._dynamo
import torch.distributed as dist
from support.job import Job


@contextlib.contextmanager
def torch_job(size, backend="plait", seconds=600):
    """Ranks that have a default process group. Their work gets None for plait's group."""

    def join(_):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(backend, timeout=timedelta(seconds=seconds))

    for module in ("plait.torch.backend.creation", "support.warm"):  # once, for all forked ranks
        importlib.import_module(module)
    with Job(size, start="fork", join=False) as job:
        job.run(join)
        yield job


@pytest.fixture
def ranks():
    with contextlib.ExitStack() as jobs:
        yield lambda *args, **options: jobs.enter_context(torch_job(*args, **options))
