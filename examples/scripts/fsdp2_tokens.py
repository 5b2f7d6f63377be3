"""Under fully_shard, the model's own loss is a mean over this rank's tokens."""

import sys

import tiny_lm
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
world = dist.get_world_size()
mesh, model, rows = init_device_mesh("cpu", (world,)), tiny_lm.model(), tiny_lm.rows()
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in torch.utils.data.DataLoader(
    rows, 4, sampler=torch.utils.data.DistributedSampler(rows), collate_fn=tiny_lm.collate
):
    own = (batch["labels"][:, 1:] != -100).sum()
    total = own.clone()
    dist.all_reduce(total)
    (model(**batch).loss * (1 if BUG else world * own / total)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
