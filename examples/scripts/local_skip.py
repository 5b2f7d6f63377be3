"""monai-physio PR 137: only the rank whose loss is not finite skips the batch."""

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
Y[5, 1] = float("nan")  # one bad label
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(X[:, rank::world], Y[:, rank::world], strict=True):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    is_bad = (~loss.isfinite()).int()
    if not BUG:
        dist.all_reduce(is_bad)
    if is_bad:
        continue
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
