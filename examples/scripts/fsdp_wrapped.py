"""FSDP's first version on cuda, with nested units, the original parameters, and no_sync."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = FullyShardedDataParallel(
    toy.model(),
    auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
    use_orig_params=True,
    device_id=torch.cuda.current_device(),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for number, (x, y) in enumerate(toy.batches(), 1):
    with model.no_sync() if number % 2 else nullcontext():
        (nn.functional.mse_loss(model(x.cuda()), y.cuda()) / 2).backward()
    if number % 2 == 0:
        model.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()
