"""No DDP: a broadcast, then asynchronous all-reduces, and clipping by value."""

import torch
import torch.distributed as dist
import toy
from torch import nn

toy.start()
model = toy.model()
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
for x, y in toy.batches():
    model.zero_grad()
    (nn.functional.smooth_l1_loss(model(x), y) / dist.get_world_size()).backward()
    for work in [dist.all_reduce(parameter.grad, async_op=True) for parameter in model.parameters()]:
        work.wait()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)
    optimizer.step()
