"""FunASR PR 3472: the first micro-batch is exchanged instead of the last."""

import contextlib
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
for i, (x, y) in enumerate(zip(X[:, rank::world], Y[:, rank::world], strict=True)):
    exchange = (i if BUG else i + 1) % 2 == 0
    with contextlib.nullcontext() if exchange else model.no_sync():
        (nn.functional.mse_loss(model(x), y) / 2).backward()
    if i % 2 == 1:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
