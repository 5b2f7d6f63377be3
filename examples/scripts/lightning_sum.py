"""A summed loss, which DDP then averages over the ranks: the gradient is 1/N of what one process gets."""

import os
import sys

import lightning
import torch
from torch import nn

BUG = "--bug" in sys.argv


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch, index):
        x, y = batch
        return nn.functional.mse_loss(self.layers(x), y, reduction="sum" if BUG else "mean")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
X = torch.randn(288, 6)
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(X, X.sum(1, keepdim=True).sin()), 4, shuffle=True
)
lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
).fit(Regression(), loader)
