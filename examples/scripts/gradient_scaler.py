"""float16 autocast with a gradient scaler, which skips its first steps, and clipping."""

import torch
import toy
from torch import nn

toy.start()
model = nn.parallel.DistributedDataParallel(toy.model())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
for x, y in toy.batches():
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
