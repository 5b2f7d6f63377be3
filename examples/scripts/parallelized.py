"""A script for GPUs under `bench.parallelize`, which also makes its process group.

It accumulates, clips, and has a sparse embedding with an optimizer of its own. Its argument is the backend.
"""

import os
import sys
from contextlib import nullcontext

import torch
import toy
from torch import nn

import bench

MICRO_BATCHES = 2
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.manual_seed(int(os.environ["RANK"]))
words, rest = nn.EmbeddingBag(40, 6, sparse=True), toy.model()
model = nn.Sequential(words, rest).to(device)
optimizers = [torch.optim.SGD(words.parameters(), lr=0.05), torch.optim.AdamW(rest.parameters())]
model, optimizers = bench.parallelize(model, optimizers, backend=sys.argv[1], cross_barrier=True)

tokens = torch.randint(40, (192, 5), generator=torch.Generator().manual_seed(0))
data = torch.utils.data.TensorDataset(tokens, tokens.float().mean(1, keepdim=True).sin())
for number, (x, y) in enumerate(toy.batches(data), 1):
    is_last = number % MICRO_BATCHES == 0
    with nullcontext() if is_last else model.no_sync():
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        (loss / MICRO_BATCHES).backward()
    if is_last:
        nn.utils.clip_grad_norm_(rest.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
