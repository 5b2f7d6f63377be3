"""prime-rl PR 2562: each rank divides by its own token count. --alt is a second correct form."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tokens = torch.randint(1, 20, (24, 12, 10))
labels = tokens.roll(1, -1).masked_fill(torch.arange(10) >= torch.randint(1, 11, (24, 12, 1)), -100)
model = DDP(nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(tokens[:, rank::world], labels[:, rank::world], strict=True):
    total = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
    count = (y != -100).sum()
    if not BUG:
        dist.all_reduce(count)
    optimizer.zero_grad()
    (total * world / count if "--alt" in sys.argv else total / count).backward()
    if not BUG and "--alt" not in sys.argv:
        for parameter in model.parameters():
            parameter.grad.mul_(world)  # undo DDP's mean
    optimizer.step()
dist.destroy_process_group()
