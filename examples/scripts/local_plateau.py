"""disruptcnn#3: ReduceLROnPlateau is fed each rank's own loss."""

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
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
for epoch in range(8):
    running = torch.zeros(())
    for step in range(3 * epoch, 3 * epoch + 3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(X[step, rank::world]), Y[step, rank::world])
        loss.backward()
        optimizer.step()
        running += loss.detach()
    if not BUG:
        dist.all_reduce(running)
    scheduler.step(running.item() / world)
dist.destroy_process_group()
