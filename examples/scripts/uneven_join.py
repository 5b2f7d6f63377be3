"""PyMarlin#80: ranks have unequal numbers of batches. The cure is model.join()."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(24, 12, 6)  # steps, global batch, features
Y = X.sum(-1, keepdim=True).sin()
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
mine = 10 if rank else 13  # batches in an epoch
for _epoch in range(2):
    with model.join(enable=not BUG):
        for x, y in zip(X[:mine, rank::world], Y[:mine, rank::world], strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    dist.barrier()
dist.destroy_process_group()
