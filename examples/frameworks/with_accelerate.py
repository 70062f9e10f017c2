"""A training loop with accelerate. Nothing here names plait.

PLAIT_REPLACE=gloo torchrun --nproc-per-node 2 examples/frameworks/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    x = torch.randn(70, 300)
    loader = DataLoader(TensorDataset(x, x[:, :3].sum(1, keepdim=True)), 8, shuffle=True)
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for inputs, targets in [*loader, *loader]:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()

    with torch.no_grad():
        errors = [accelerator.gather_for_metrics(model(x) - y) for x, y in loader]
    weights = sum(p.double().abs().sum().item() for p in model.parameters())
    accelerator.print("result:", torch.cat(errors).square().mean().item(), weights)
    accelerator.end_training()
