"""Lightning Fabric, with a sparse embedding and a branch that only some steps use."""

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(40, 8, sparse=True)
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(2))

    def forward(self, items, task):
        return self.heads[task](self.items(items).mean(1)).flatten()


fabric = Fabric(accelerator="cpu", devices=4, strategy=DDPStrategy(find_unused_parameters=True))
fabric.launch()
fabric.seed_everything(0)
data = torch.utils.data.TensorDataset(torch.randint(40, (192, 3)), torch.rand(192))
model = Ratings()
model, optimizer = fabric.setup(model, torch.optim.Adagrad(model.parameters(), lr=0.1))
for step, (items, ratings) in enumerate(fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 4))):
    fabric.backward(nn.functional.mse_loss(model(items, step % 2), ratings))
    optimizer.step()
    optimizer.zero_grad()
