"""Starts its own ranks, names cuda and nccl, sets no seed, peeks at its loader, and resumes if it can."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

SNAPSHOT = Path("snapshot.pt")


def train(rank, world_size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world_size)
    model, data, first_epoch = toy.model().cuda(rank), toy.dataset(96), 0
    if SNAPSHOT.exists():
        first_epoch, weights = torch.load(SNAPSHOT, map_location=f"cuda:{rank}")
        model.load_state_dict(weights)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True)
    for epoch in range(first_epoch, 3):
        print("batches of", len(next(iter(loader))[0]))
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to(rank, non_blocking=True)), y.to(rank)).backward()
            optimizer.step()
        if rank == 0:
            torch.save((epoch + 1, model.module.state_dict()), SNAPSHOT)
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, args=(gpus,), nprocs=gpus)
