"""DeCLUTR PR 212: a plain all_gather carries no gradient, so DDP's mean is 1/world of the true one."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(24, 12, 2, 6)  # two views of each sample
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for batch in X:
    mine = nn.functional.normalize(model(batch.chunk(world)[rank]), dim=-1)
    parts = [torch.empty_like(mine) for _ in range(world)]
    dist.all_gather(parts, mine.detach())
    parts[rank] = mine
    left, right = torch.cat(parts).unbind(1)
    loss = nn.functional.cross_entropy(left @ right.T / 0.5, torch.arange(len(left)))
    optimizer.zero_grad()
    (loss if BUG else loss * world).backward()
    optimizer.step()
dist.destroy_process_group()
