"""A contrastive loss over a gather that carries gradients. --bug keeps to the rank's own negatives."""

import sys

import torch
import torch.distributed.nn
import toy
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 4))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        views = nn.functional.normalize(self.layers(x.view(-1, 2, 3)), dim=-1)
        if "--bug" not in sys.argv:
            views = torch.cat(torch.distributed.nn.all_gather(views))
        return self.temperature * views[:, 0] @ views[:, 1].T


toy.start()
model = nn.parallel.DistributedDataParallel(Encoder())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, _ in toy.batches():
    logits = model(x)
    nn.functional.cross_entropy(logits, torch.arange(len(logits))).backward()
    optimizer.step()
    optimizer.zero_grad()
