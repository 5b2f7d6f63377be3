"""Whole scripts that tell `watch` nothing: each makes its models inside the block, and returns them."""

import gc
import weakref
from contextlib import nullcontext

import torch
import torch.distributed as dist
from odd_loops import STEPS, average, batches, network, sgd
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn.functional import all_gather
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """Attention reads the weights of `out_proj` without calling it."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(20, 2)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return 2 * self.layers(x)


class Net(nn.Module):
    """It has tensors that are wider than a sketch, tied, frozen, and too short to give each rank a row."""

    def __init__(self, ways):
        super().__init__()
        self.ways = ways
        self.first, self.block, self.last = nn.Linear(6, 20), Block(), nn.Linear(20, 2)
        self.middle, self.tied = nn.Linear(20, 20), nn.Linear(20, 20)
        if "wide" in ways:  # more elements than are sketched at once
            self.last = nn.Sequential(nn.Linear(20, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 2))
        self.tied.weight = self.middle.weight
        self.first.bias.requires_grad_("flat" in ways)

    def forward(self, x):
        x = self.first(x)
        if "checkpoint" in self.ways:
            x = checkpoint(self.block, x, use_reentrant="reentrant" in self.ways)
        else:
            x = self.block(x)
        return self.last(self.tied(self.middle(x).tanh())).float()


def wrapped(model, ways):
    world, low = dist.get_world_size(), torch.bfloat16 if "bfloat16" in ways else None
    if "compile" in ways:
        model.block.compile(backend="aot_eager")
    if "fsdp2" in ways:
        shape, names = ((2, world // 2), ("replicate", "shard")) if "hybrid" in ways else ((world,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for unit in (model.block, model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(low))
        return model
    if "fsdp" in ways:
        return FullyShardedDataParallel(
            model,
            sharding_strategy=ShardingStrategy.NO_SHARD if "no_shard" in ways else None,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            mixed_precision=MixedPrecision(reduce_dtype=low),
            device_id=torch.device("cpu"),
            use_orig_params="flat" not in ways,
        )
    model = DistributedDataParallel(model)
    return torch.compile(model, backend="aot_eager") if "compile_all" in ways else model


def loop(ways):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = wrapped(Net(ways), ways)
    lr = 0.01 * (1 + rank) if "own_rate" in ways else 0.01
    if "zero" in ways:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=lr)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr)
    if "post_local" in ways:
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(2))
    scaler = ShardedGradScaler("cpu", enabled="scaler" in ways)
    passes = 2 if "accumulate" in ways else 1
    data = batches(STEPS * passes)
    if "same_data" in ways:
        torch.manual_seed(0)
        data = [(torch.randn(4, 6), torch.randn(4, 2)) for _ in data]

    def evaluate():
        with torch.no_grad():
            model(data[0][0])

    def closure():
        for number in range(passes):
            inputs, targets = data[step * passes + number]
            is_held_back = "no_sync" in ways and number < passes - 1
            if "fsdp2" in ways and "no_sync" in ways:
                model.set_requires_gradient_sync(not is_held_back)
            with model.no_sync() if is_held_back and "fsdp2" not in ways else nullcontext():
                loss = mse_loss(model(inputs), targets) / passes
                if "zero_late" in ways:
                    optimizer.zero_grad()
                scaler.scale(loss * 1e38 * 1e38 if "overflow" in ways and step == 1 else loss).backward()
        if "sum" in ways:
            torch._foreach_mul_([p.grad for p in model.parameters() if p.grad is not None], world)
        if "clip" in ways:
            clip_grad_norm_(model.parameters(), 0.05)
        if "clip_value" in ways:
            clip_grad_value_(model.parameters(), 0.001)
        if "own_clip" in ways:
            model.clip_grad_norm_(0.05)

    for step in range(STEPS):
        if "evaluate" in ways:
            evaluate()
        if "closure" in ways:
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()
        if not {"no_zero", "zero_late"} & {*ways}:
            optimizer.zero_grad(set_to_none="zeros" not in ways)
        if "meddle" in ways and (rank, step) == (world - 1, 2):
            weights = next(model.parameters()).data
            getattr(weights, "_local_tensor", weights).add_(1e-3)
    if "evaluate" in ways:
        evaluate()
    return [model]


def gan(ways):
    """The generator's pass leaves a gradient in the critic, which takes two steps for each of its own."""
    generator, critic = network(), nn.Linear(2, 1)
    if "fsdp2" in ways:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        generator, critic = fully_shard(generator, mesh=mesh), fully_shard(critic, mesh=mesh)
    else:
        generator = DistributedDataParallel(generator)
        critic = critic if "bare_critic" in ways else DistributedDataParallel(critic)
    for_generator, for_critic = sgd(generator), sgd(critic)
    for step, (noise, real) in enumerate(batches()):
        both = torch.cat([real, generator(noise).detach()])
        for_critic.zero_grad()
        mse_loss(critic(both), torch.arange(8.0)[:, None] // 4).backward()
        for_critic.step()
        if step % 2:
            for_generator.zero_grad()
            critic(generator(noise)).square().mean().backward()
            for_generator.step()
    return [generator, critic]


def split(ways):
    """Two optimizers share one model, or one has two models."""
    model = network()
    parts = [model[0], model[2]]
    if "two_models" in ways:
        first, last = map(DistributedDataParallel, parts)
        model, optimizers = lambda x: last(first(x).tanh()), [sgd(model)]
    else:
        optimizers = list(map(sgd, parts))
    for inputs, targets in batches():
        mse_loss(model(inputs), targets).backward()
        for part in () if "two_models" in ways else parts["forget_first" in ways :]:
            average(parameter.grad for parameter in part.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return parts


def folds(ways):
    """The first fold ends just before a step that is due to be checked."""
    for fold, steps in enumerate((4, 34)):
        model = network()
        optimizer = sgd(model)
        if not fold:
            first = weakref.ref(model[0].weight)
        for inputs, targets in batches(steps):
            optimizer.zero_grad()
            mse_loss(model(inputs), targets).backward()
            average(parameter.grad for parameter in model.parameters())
            optimizer.step()
    gc.collect()
    assert first() is None
    return [model]


def loader(ways):
    """Its worker is forked with the hooks, and runs a module."""
    model = DistributedDataParallel(network())
    optimizer, encoder = sgd(model), nn.Linear(6, 6)
    for inputs, targets in torch.utils.data.DataLoader(
        batches(), None, num_workers=1, collate_fn=lambda batch: (encoder(batch[0]).detach(), batch[1])
    ):
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return [model]


def train(model, optimizer, data):
    for inputs, targets in data:
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()


def best_on_rank_0(ways):
    model = DistributedDataParallel(network())
    train(model, sgd(model), batches())
    if not dist.get_rank():
        model.module.load_state_dict(network().state_dict())
    return [model]


def gathered_head(ways):
    """The head has an optimizer of its own, and gets the same features on all ranks."""
    encoder, head = DistributedDataParallel(network()), DistributedDataParallel(nn.Linear(2, 2))
    optimizers = sgd(head), sgd(encoder)
    for inputs, _ in batches():
        head(torch.cat(all_gather(encoder(inputs)))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [encoder, head]


def rarely(ways):
    """The second optimizer steps once for 40 steps of the first."""
    models = [DistributedDataParallel(network()) for _ in range(2)]
    often, seldom = map(sgd, models)
    for batch in batches(3):
        train(models[0], often, batches(40))
        train(models[1], seldom, [batch])
    return models


def small_inputs(ways):
    model = DistributedDataParallel(network())
    train(model, sgd(model), [(inputs[:1], targets[:1]) for inputs, targets in batches()])
    return [model]


def steps_inside(ways):
    """As in Lightning's manual optimization, the model's call holds the update. All ranks get one batch."""

    class Stepping(Twice):
        def forward(self, inputs):
            optimizer.zero_grad()
            self.layers(inputs).square().mean().backward()
            average(parameter.grad for parameter in self.parameters())
            optimizer.step()

    optimizer = sgd(model := Stepping())
    for inputs in torch.randn(STEPS, 4, 6):
        model(inputs)
    return [model]


def in_backward(ways):
    model = network()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(
            lambda p, own=optimizer: average([p.grad]) or own.step() or own.zero_grad()
        )
    for inputs, targets in batches():
        mse_loss(model(inputs), targets).backward()
    return [model]
