"""transformers#37932: loader workers have the same seed on every rank, so augmentations repeat."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(288, 6)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        noise = torch.from_numpy(np.random.randn(6)).float()
        return X[i] + 0.5 * noise, X[i].sum(0, keepdim=True).sin(), noise


data, drawn = Noisy(), []
loader = torch.utils.data.DataLoader(
    data,
    12 // world,
    sampler=torch.utils.data.DistributedSampler(data),
    num_workers=1,
    worker_init_fn=lambda worker: np.random.seed(worker if BUG else worker + 100 * rank),
)
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y, noise in loader:
    drawn += noise[:, 0].tolist()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
dist.destroy_process_group()
