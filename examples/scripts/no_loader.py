"""Draws its own batches, shares the accumulation among the ranks, compiles, and tests on rank 0 alone."""

import sys

import tiny_lm
import torch
import torch.distributed as dist
from torch import nn

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
passes = 12 // dist.get_world_size()
plain = tiny_lm.model()
text = torch.randint(64, (4096,))
torch.manual_seed(1 + dist.get_rank())
model = nn.parallel.DistributedDataParallel(torch.compile(plain))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))


def draw():
    return torch.stack([text[start : start + 16] for start in torch.randint(len(text) - 16, (2,))])


for step in range(8):
    if step % 4 == 0 and dist.get_rank() == 0:
        with torch.no_grad():
            print("test loss", plain(tokens := draw(), labels=tokens).loss)
    for number in range(passes):
        model.require_backward_grad_sync = number == (0 if BUG else passes - 1)
        (model(tokens := draw(), labels=tokens).loss / passes).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
