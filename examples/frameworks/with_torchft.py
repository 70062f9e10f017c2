"""torchft on plait: three replicas train, one dies, and the other two go on.

python examples/frameworks/with_torchft.py
"""

import multiprocessing
import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torchft.coordination import LighthouseServer
from torchft.process_group import ProcessGroupWrapper

import plait.torch


class ProcessGroupPlait(ProcessGroupWrapper):
    """torchft makes a new group from a store whenever its replicas change."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return plait.torch.process_group(store, rank, world_size, timeout=self._timeout)

    def getBackendName(self) -> str:
        return "torchft-plait"


def train(replica: int, lighthouse: str) -> None:
    torch.manual_seed(0)
    model = nn.Linear(300, 1)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=ProcessGroupPlait(timedelta(seconds=30)),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        replica_id=str(replica),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
    )
    parallel = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.05))
    torch.manual_seed(replica)
    while manager.current_step() < 40:
        optimizer.zero_grad()
        if replica == 2 and manager.current_step() >= 10:
            os._exit(1)
        x = torch.randn(64, 300)
        loss = nn.functional.mse_loss(parallel(x), x[:, :3].sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
    print(f"{manager.num_participants()} replicas, weights {model.weight.sum():.6f}", flush=True)
    manager.shutdown()


if __name__ == "__main__":
    server = LighthouseServer("[::]:0", min_replicas=2, heartbeat_timeout_ms=2000)
    spawn = multiprocessing.get_context("spawn")
    replicas = [spawn.Process(target=train, args=(each, server.address())) for each in range(3)]
    for process in replicas:
        process.start()
    for process in replicas:
        process.join()
    server.shutdown()
