"""DeepSpeed's ZeRO on the CPU. Nothing here names plait.

    PLAIT_REPLACE=gloo DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 \\
        examples/frameworks/with_deepspeed.py
"""

import deepspeed
import torch
from torch import nn

if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    rank, results = torch.distributed.get_rank(), []
    for stage in (1, 2, 3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": stage}}
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for x in torch.randn(5, torch.distributed.get_world_size(), 8, 300)[:, rank]:
            loss = nn.functional.mse_loss(engine(x), x[:, :3].sum(1, keepdim=True))
            engine.backward(loss)
            engine.step()
        results.append(loss.item())
    if rank == 0:
        print("result:", *results)
    torch.distributed.destroy_process_group()
