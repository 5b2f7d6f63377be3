"""pytorch#49794: batch norm takes its statistics from the rank's share. Layer norm does not."""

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
norm = nn.BatchNorm1d(16) if BUG else nn.LayerNorm(16)
model = DDP(nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(X[:, rank::world], Y[:, rank::world], strict=True):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
dist.destroy_process_group()
