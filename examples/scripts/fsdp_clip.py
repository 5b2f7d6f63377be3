"""pytorch#72548: the plain clipping function sees only this rank's shard of an FSDP model."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(24, 12, 6)  # steps, global batch, features
Y = X.sum(-1, keepdim=True).sin()
model = FSDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)), device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(X[:, rank::world], Y[:, rank::world], strict=True):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    if BUG:
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    else:
        model.clip_grad_norm_(0.2)
    optimizer.step()
dist.destroy_process_group()
