"""A small regression task, for the scripts beside this file."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def model():
    return nn.Sequential(
        nn.Linear(6, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )


def dataset(samples=192, seed=1):
    inputs = torch.randn(samples, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def start():
    """Joins the process group. Each rank has a seed of its own."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def batches(data=None, batch_size=4, epochs=2, **options):
    data = data or dataset()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size, sampler=sampler, **options)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader
