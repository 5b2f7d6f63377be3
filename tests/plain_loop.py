"""A training script as people write them, right and wrong. Of Lockstep it uses `bench.watch` alone."""

import copy
import hashlib
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import bench


class Net(nn.Module):
    def __init__(self, ways):
        super().__init__()
        self.ways = ways
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)
        self.middle, self.frozen = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False)

    def forward(self, x):
        x = nn.functional.dropout(self.frozen(self.norm(self.first(x)).relu()), 0.1)
        if "checkpoint" in self.ways:
            x = checkpoint(self.middle, x, use_reentrant=True)
        elif "unused" not in self.ways or torch.rand(()) < 0.4:
            x = self.middle(x)
        return self.last(x)


def exchange_by_hand(model, ways, step):
    rank, world = dist.get_rank(), dist.get_world_size()
    if "clip_first" in ways:
        clip_grad_norm_(model.parameters(), 0.05)
    for name, parameter in model.named_parameters():
        if parameter.grad is None or "no_exchange" in ways or ("forget_bias" in ways and name == "last.bias"):
            continue
        if "drop_rank" in ways and rank == 1:
            parameter.grad.zero_()
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if "sum" in ways else 8 if "divide_by_8" in ways else world
        if "corrupt" in ways and (rank, step, name) == (2, 4, "middle.weight"):
            parameter.grad[:2] = parameter.grad[-2:]


def train(ways, is_watched, **settings):
    """The hash of the weights and buffers, and what `watch` found."""
    rank, world, by_hand = dist.get_rank(), dist.get_world_size(), "hand" in ways
    torch.manual_seed(rank if "no_broadcast" in ways else 0)
    plain = Net(ways).to(dtype := torch.bfloat16 if "bfloat16" in ways else torch.float32)
    model = plain if by_hand else DistributedDataParallel(plain, find_unused_parameters="unused" in ways)
    if "fp16_hook" in ways:
        model.register_comm_hook(None, fp16_compress_hook)
    if "tensor_hooks" in ways:
        for parameter in (p for p in plain.parameters() if p.requires_grad):
            parameter.register_hook(lambda grad: dist.all_reduce(grad := grad.clone()) or grad)
    torch.manual_seed(0 if "one_seed" in ways else rank)
    data = torch.Generator().manual_seed(min(rank, 1) if "same_data" in ways else rank)
    outside = [nn.Parameter(torch.ones(3))] if "outside" in ways else []
    lr = 0.01 * (1 + rank) if "own_rate" in ways else 0.01
    optimizer = torch.optim.Adam([*model.parameters(), *outside], lr, fused="fused" in ways)
    scaler = torch.amp.GradScaler(
        "cpu",
        init_scale=100 if "odd_scale" in ways else 1 / world if "small_scale" in ways else 2**16,
        enabled="scaler" in ways,
    )
    passes = 3 if "accumulate" in ways else 1

    with bench.watch(model, optimizer, **settings) if is_watched else nullcontext() as watched:
        for step in range(7):
            for buffer in plain.buffers() if by_hand and "own_buffers" not in ways else ():
                dist.broadcast(buffer, 0)
            if "no_grad_pass" in ways:
                with torch.no_grad():
                    model(torch.randn(6, 8))
            for number in range(passes):
                inputs, labels = (
                    torch.randn(6, 8, generator=data).to(dtype),
                    torch.randint(3, [6], generator=data),
                )
                with model.no_sync() if "no_sync" in ways and number < passes - 1 else nullcontext():
                    loss = nn.functional.cross_entropy((plain if "bypass" in ways else model)(inputs), labels)
                    if "two_views" in ways:
                        loss = (
                            loss + nn.functional.cross_entropy(model(-inputs), labels) + model(inputs).mean()
                        )
                    if "weighted" in ways:
                        loss = (model(inputs).square() * torch.full([6, 3], 1 / world)).mean()
                    if "traced" in ways and not rank:
                        torch.jit.trace(plain, inputs, check_trace=False)
                    for parameter in outside:
                        loss = loss + (parameter * inputs[0, :3]).sum()
                    if "penalty" in ways:
                        loss = (
                            loss + torch.autograd.grad(loss, plain.last.weight, create_graph=True)[0].norm()
                        )
                    if "overflow" in ways and step == 1:
                        loss = loss * 1e38 * 1e38
                    loss = loss * (256 if "heavy" in ways else 0.25 if "light" in ways else 1)
                    loss = loss / (1 if "divide_later" in ways else passes)
                    scaler.scale(loss / world if "divide_loss" in ways else loss).backward()
            if by_hand:
                exchange_by_hand(plain, ways, step)
            if "fused" not in ways:
                scaler.unscale_(optimizer)
            for parameter in (p for p in plain.parameters() if p.grad is not None):
                parameter.grad /= passes if "divide_later" in ways else world if "divide_again" in ways else 1
            if "clip" in ways:
                clip_grad_norm_(model.parameters(), 0.05)
            if "clip_value" in ways:
                clip_grad_value_(model.parameters(), 0.01)
            if "clip_one" in ways:
                clip_grad_value_(plain.last.parameters(), 0.01)
            if "zero_early" in ways:
                optimizer.zero_grad()
            if "damp" in ways:
                plain.last.weight.grad *= 0.37
            if "copy" in ways:
                copy.deepcopy(plain)
            scaler.step(optimizer)
            scaler.update()
            if "no_zero" not in ways:
                optimizer.zero_grad(set_to_none="zeros" not in ways)
            if "meddle" in ways and (rank, step) == (1, 2):
                plain.last.bias.data += 1e-3
    state = b"".join(t.flatten().view(torch.uint8).numpy().tobytes() for t in plain.state_dict().values())
    return hashlib.sha256(state).hexdigest(), watched
