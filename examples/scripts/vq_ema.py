"""espnet PR 6284: a codebook's moving average uses the local batch, and DDP keeps rank 0's alone."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(24, 12, 6)


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 3), nn.Linear(3, 6)
        self.register_buffer("book", torch.cat([torch.randn(4, 3), torch.ones(4, 1)], 1))  # sums, counts

    def forward(self, x):
        z, codes = self.encode(x), self.book[:, :3] / self.book[:, 3:]
        hits = nn.functional.one_hot(torch.cdist(z, codes).argmin(1), 4).float()
        seen = hits.T @ torch.cat([z.detach(), torch.ones(len(z), 1)], 1)
        if not BUG:
            dist.all_reduce(seen)
        self.book.lerp_(seen, 0.1)
        return self.decode(z + (hits @ codes - z).detach())


model = DDP(Quantizer())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x in X[:, rank::world]:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x).backward()
    optimizer.step()
dist.destroy_process_group()
