"""KAIR PR 106: set_epoch is never called, so every epoch has the same batches."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(96, 6)
data = torch.utils.data.TensorDataset(X, X.sum(-1, keepdim=True).sin())
sampler = torch.utils.data.DistributedSampler(data)
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(4):
    if not BUG:
        sampler.set_epoch(epoch)
    for x, y in torch.utils.data.DataLoader(data, 12 // world, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
dist.destroy_process_group()
