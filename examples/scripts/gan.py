"""A generator and a discriminator, each with its optimizer, and noise that is drawn in the loop."""

import torch
import toy
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel as DDP

toy.start()
generator = DDP(nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 6)))
discriminator = DDP(nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)))
for_generator, for_discriminator = (
    torch.optim.Adam(model.parameters(), 2e-3, (0.5, 0.999)) for model in (generator, discriminator)
)
for real, _ in toy.batches():
    fake = generator(torch.randn(len(real), 3))
    for_discriminator.zero_grad()
    softplus(-discriminator(real)).mean().backward()
    softplus(discriminator(fake.detach())).mean().backward()
    for_discriminator.step()
    for_generator.zero_grad()
    softplus(-discriminator(fake)).mean().backward()
    for_generator.step()
