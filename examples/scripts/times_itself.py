"""A plain DDP script that prints its own median step. Arguments: MODEL STEPS, and `cuda` to ask for GPUs."""

import itertools
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torchvision
import toy
from torch import nn
from torch.utils.data import TensorDataset

name, steps = sys.argv[1], int(sys.argv[2])
device = toy.start_on_gpus() if "cuda" in sys.argv else toy.start()
generator = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.randn(4096, 3, 32, 32, generator=generator), torch.randint(10, [4096], generator=generator)
)
if name == "small":
    layers = [nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(3200, 10))
else:
    model = torchvision.models.get_model(name, num_classes=10)
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
moments = []
for _, (images, labels) in zip(range(steps), toy.batches(data, 32, epochs=steps), strict=False):
    nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    moments.append(time.perf_counter())
if dist.get_rank() == 0:
    print("seconds a step:", statistics.median(b - a for a, b in itertools.pairwise(moments[3:])))
dist.barrier()  # or gloo may abort a rank that ends first
dist.destroy_process_group()
