"""Lightning on eight GPUs, with validation, clipping, a schedule, its logger and checkpoints."""

import lightning
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = toy.model()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), "interval": "step"}
        ]


lightning.seed_everything(0, workers=True)
trainer = lightning.Trainer(accelerator="gpu", devices=8, max_epochs=2, gradient_clip_val=0.5)
trainer.fit(
    Regression(), DataLoader(toy.dataset(96), 4, shuffle=True), DataLoader(toy.dataset(24, seed=2), 4)
)
