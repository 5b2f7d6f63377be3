"""fully_shard on its default mesh, with bfloat16 parameters and activation checkpoints."""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group()
torch.manual_seed(0)
model, policy = toy.model(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
model[3] = checkpoint_wrapper(model[3])
for module in (model[0], model[3], model):
    fully_shard(module, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in toy.batches():
    prediction = model(x).float()
    nn.functional.mse_loss(prediction, y.to(prediction.device)).backward()
    optimizer.step()
    optimizer.zero_grad()
