"""A small regression task, for the scripts beside this file."""

import os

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


def start(transport="gloo"):
    """Joins the process group. Each rank has a seed of its own."""
    dist.init_process_group(transport)
    torch.manual_seed(dist.get_rank())


def start_on_gpus():
    """Does as `start`, but over NCCL if there are GPUs. Returns this rank's device."""
    if not torch.cuda.is_available():
        start()
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    start("nccl")
    return torch.device("cuda", torch.cuda.current_device())


def batches(data=None, batch_size=4, epochs=2, **options):
    data = data or dataset()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size, sampler=sampler, **options)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader
