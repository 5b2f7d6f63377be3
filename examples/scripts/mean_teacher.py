"""A teacher that is a moving average of the student, and a learned weight that is no module's."""

import copy

import torch
import torch.distributed as dist
import toy
from torch import nn

toy.start()
student = nn.parallel.DistributedDataParallel(toy.model())
teacher = copy.deepcopy(student.module).requires_grad_(False).eval()
log_variance = torch.zeros((), requires_grad=True)
optimizer = torch.optim.SGD([*student.parameters(), log_variance], lr=0.05, momentum=0.9, nesterov=True)
for x, y in toy.batches():
    with torch.no_grad():
        soft = teacher(x)
    prediction = student(x + 0.1 * torch.randn_like(x))
    loss = (
        (prediction - y).square().mean() / log_variance.exp()
        + log_variance
        + (prediction - soft).square().mean()
    )
    optimizer.zero_grad()
    loss.backward()
    dist.all_reduce(log_variance.grad.div_(dist.get_world_size()))
    optimizer.step()
    with torch.no_grad():
        for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(parameter, 0.1)
