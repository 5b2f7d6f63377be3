"""ZeroRedundancyOptimizer, with parameter groups and a one-cycle schedule."""

import torch
import toy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

toy.start()
model = nn.parallel.DistributedDataParallel(toy.model(), gradient_as_bucket_view=True)
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=1e-2)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=100, cycle_momentum=False)
for x, y in toy.batches():
    optimizer.zero_grad(set_to_none=False)
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    schedule.step()
