"""Accelerate, with noise drawn for each sample, a test, and a saved state. --bug seeds all ranks alike."""

import sys

import torch
import toy
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()
set_seed(0, device_specific="--bug" not in sys.argv)
model = nn.Sequential(nn.Linear(7, 32), nn.SiLU(), nn.Linear(32, 6))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, training, test = accelerator.prepare(
    model, optimizer, DataLoader(toy.dataset(100), 4, shuffle=True), DataLoader(toy.dataset(30, seed=2), 8)
)


def errors(clean):
    noise, time = torch.randn_like(clean), torch.randint(1, 100, (len(clean), 1), device=clean.device) / 100
    return (model(torch.cat([clean.lerp(noise, time), time], 1)) - noise).square().mean(1)


for _ in range(2):
    for clean, _ in training:
        accelerator.backward(errors(clean).mean())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        accelerator.print(
            torch.cat([accelerator.gather_for_metrics(errors(clean)) for clean, _ in test]).mean()
        )
    accelerator.save_state("diffusion")
