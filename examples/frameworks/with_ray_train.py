"""DDP on two workers of Ray Train. Nothing here names plait.

    PLAIT_REPLACE=gloo python examples/frameworks/with_ray_train.py

On a cluster that is running already, give the variable to `ray job submit --runtime-env-json`.
"""

import tempfile

import ray.train.torch
import torch
from torch import nn


def train() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters())
    rank = ray.train.get_context().get_world_rank()
    for x in torch.randn(5, 2, 8, 300)[:, rank]:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :3].sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
    if rank == 0:
        print("result:", loss.item(), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ray.train.torch.TorchTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()
