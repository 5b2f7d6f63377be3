"""accelerate PR 4276: a stream that shards itself is sharded again, and most samples are never seen."""

import sys

import torch
import torch.distributed as dist
from accelerate.data_loader import IterableDatasetShard
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(288, 6)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((x, x.sum(0, keepdim=True).sin()) for x in X[rank::world])


stream, size = Stream(), 12 // world
if BUG:
    stream = IterableDatasetShard(stream, batch_size=size, num_processes=world, process_index=rank)
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in torch.utils.data.DataLoader(stream, batch_size=size):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
dist.destroy_process_group()
