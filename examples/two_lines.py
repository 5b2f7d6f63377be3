"""An ordinary training script, in which `bench.parallelize` takes the place of DDP.

usage: torchrun --nproc-per-node 2 examples/two_lines.py [bucketed | byteps | ddp]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import bench

backend = sys.argv[1] if len(sys.argv) > 1 else "bucketed"
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

if backend == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    model, optimizer = bench.parallelize(model, optimizer, backend=backend)

for _ in range(100):
    inputs = torch.randn(32, 16)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(f"last loss {loss.item():.6f}")
dist.destroy_process_group()
