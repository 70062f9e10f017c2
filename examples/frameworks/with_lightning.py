"""Lightning with DDP on two processes, which it starts itself. Nothing here names plait.

PLAIT_REPLACE=gloo python examples/frameworks/with_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(70, 300)
    loader = DataLoader(TensorDataset(x, x[:, :3].sum(1, keepdim=True)), batch_size=8)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Regression(), loader, loader)
    if trainer.is_global_zero:
        weights = sum(p.double().abs().sum().item() for p in model.parameters())
        print("result:", trainer.callback_metrics["loss"].item(), weights)
