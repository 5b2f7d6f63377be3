"""diffusers#3954: a prepared scheduler advances once for each process, so the warm-up ends too soon."""

import sys

import torch
from accelerate import Accelerator
from torch import nn

BUG = "--bug" in sys.argv
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
X = torch.randn(288, 6)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
warm_up = 8 if BUG else 8 * accelerator.num_processes
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warm_up))
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(X, X.sum(1, keepdim=True).sin()), 4, shuffle=True
)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
accelerator.end_training()
