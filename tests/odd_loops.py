"""Scripts that a watcher could mistake for wrong, or could stop. Each returns what `watch` found."""

import os
from contextlib import ExitStack, nullcontext, suppress
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

import bench

# Longer than the launcher waits, so a rank that sits out the timeout fails the test.
FOR_EVER = 1e5
STEPS = 6


class ExchangingSGD(torch.optim.SGD):
    """As Horovod's optimizers do, it exchanges inside `step`."""

    def step(self):
        average(parameter.grad for parameter in self.param_groups[0]["params"])
        super().step()


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def batches(count=STEPS):
    draw = torch.Generator().manual_seed(dist.get_rank())
    return [(torch.randn(4, 6, generator=draw), torch.randn(4, 2, generator=draw)) for _ in range(count)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def nothing(step):
    pass


def fit(model, optimizer=None, *, before=nothing, after=nothing, watching=None, data=None, **settings):
    """`before` and `after` surround each update."""
    optimizer = optimizer or sgd(model)
    with bench.watch(watching or model, optimizer, **{"timeout": FOR_EVER} | settings) as watched:
        for step, (inputs, targets) in enumerate(data or batches()):
            model.zero_grad()
            mse_loss(model(inputs), targets).backward()
            before(step)
            optimizer.step()
            after(step)
    return watched


def partial_replica(kind):
    rank, plain, cpu = dist.get_rank(), network(), torch.device("cpu")
    if kind in ("fsdp", "fsdp_orig", "fsdp_inner"):
        model = FullyShardedDataParallel(plain, device_id=cpu, use_orig_params=kind != "fsdp")
        return fit(model, watching=plain if kind == "fsdp_inner" else model)
    if kind == "fsdp_deep":
        return fit(nn.Sequential(nn.Sequential(FullyShardedDataParallel(plain, device_id=cpu))))
    if kind == "fsdp2":
        return fit(fully_shard(plain, mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
    if kind == "zero":
        model = DistributedDataParallel(plain)
        return fit(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))
    if kind == "flat":
        shard = parameters_to_vector(plain.parameters()).detach().chunk(dist.get_world_size())[rank]
        return fit(plain, torch.optim.SGD([nn.Parameter(shard)], 0.1))
    if kind == "experts":
        plain[2].weight.data += rank
        return fit(plain, before=lambda _: average(p.grad for p in plain[0].parameters()))
    if kind == "stages":
        return fit(plain, sgd(plain[2 if rank else 0]))
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    if kind == "subgroup_by_hand":
        return fit(plain, before=lambda _: average((p.grad for p in plain.parameters()), group))
    model = DistributedDataParallel(plain, process_group=group)
    return fit(model, watching=plain if kind == "subgroup_inner" else model)


def changed_gradient(kind):
    model, draw = DistributedDataParallel(network()), torch.Generator().manual_seed(0)
    weight = model.module[0].weight

    def change(step):
        if kind == "noise":
            weight.grad += 1e-3 * torch.randn(weight.shape, generator=draw)
        elif kind == "faint_noise":
            weight.grad *= 1 + 1e-4 * torch.randn(weight.shape, generator=draw)
        elif kind == "centralised":
            weight.grad -= weight.grad.mean(1, keepdim=True)
        elif kind == "mask":
            weight.grad[::2] = 0
        elif kind == "cancelled":
            weight.grad = None
        elif kind == "multiplied":
            weight.grad *= dist.get_world_size()
        elif kind == "damped":
            weight.grad /= dist.get_world_size()
        elif kind == "skipped" and step == 0:
            model.zero_grad()
        for parameter in model.parameters() if kind in ("sign", "normalised") else ():
            parameter.grad /= parameter.grad.abs() if kind == "sign" else parameter.grad.norm() / 5

    return fit(model, before=change)


def by_hand(kind):
    model, rank = network(), dist.get_rank()

    def weigh(_):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.mul_((1 + rank) / 6))

    if kind == "weighted_ranks":
        return fit(model, before=weigh)
    if kind == "averaged_weights":
        return fit(model, after=lambda _: average(p.data for p in model.parameters()))
    return fit(model, ExchangingSGD(model.parameters(), 0.1))


def accumulation(kind):
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    with bench.watch(model, optimizer) as watched:
        for step, (inputs, targets) in enumerate(batches()):
            for rows in (slice(2), slice(2, 4)):
                mse_loss(model(inputs[rows]), targets[rows]).backward()
                if kind == "clip_between":
                    clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if kind == "decayed":
                torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 0.5)
            elif kind == "clip_between" or step % 3 == 2:
                optimizer.zero_grad()
    return watched


def equal_inputs(kind):
    model = DistributedDataParallel(nn.Sequential(network(), nn.Dropout(0.5 if kind == "constant" else 0)))
    torch.manual_seed(dist.get_rank())
    values = [1.0] * STEPS if kind == "constant" else map(float, range(STEPS))
    return fit(model, data=[(torch.full([4, 6], v), y) for v, (_, y) in zip(values, batches(), strict=True)])


def local_state(kind):
    plain = nn.Sequential(network(), nn.BatchNorm1d(2))
    plain.average = nn.Parameter(torch.zeros(()), requires_grad=False)
    if kind == "replicate":
        return fit(replicate(plain))
    model = DistributedDataParallel(plain, broadcast_buffers=kind == "frozen")
    if kind == "frozen":
        return fit(model, after=lambda _: plain.average.add_(dist.get_rank()))
    return fit(model, watching=plain if kind == "inner" else model)


def gan():
    """Two blocks at once. The generator's pass leaves a gradient in the critic."""
    generator, critic = DistributedDataParallel(network()), DistributedDataParallel(nn.Linear(2, 1))
    for_generator, for_critic = sgd(generator), sgd(critic)
    with bench.watch(generator, for_generator) as first, bench.watch(critic, for_critic) as second:
        for noise, real in batches():
            fake = generator(noise)
            for_critic.zero_grad()
            mse_loss(critic(torch.cat([real, fake.detach()])), torch.arange(8.0)[:, None] // 4).backward()
            for_critic.step()
            for_generator.zero_grad()
            critic(fake).square().mean().backward()
            for_generator.step()
    assert first.verdict == second.verdict, (first, second)
    return second


def closure(kind):
    plain = network()
    model = plain if kind == "no_exchange" else DistributedDataParallel(plain)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2) if kind == "lbfgs" else sgd(model)
    with bench.watch(model, optimizer) as watched:
        for inputs, targets in batches():

            def evaluate(inputs=inputs, targets=targets):
                optimizer.zero_grad()
                (loss := mse_loss(model(inputs), targets)).backward()
                average([loss := loss.detach()])
                return loss

            optimizer.step(evaluate)
    return watched


def summed(kind):
    """DDP's mean is undone, which is right only if the loss is this rank's share of the whole."""
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (STEPS, 12, 10))
    labels = tokens.roll(1, -1).masked_fill(torch.arange(10) >= torch.randint(1, 11, (STEPS, 12, 1)), -100)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)))
    optimizer = sgd(model)
    with bench.watch(model, optimizer) as watched:
        for x, y in zip(tokens[:, rank::world], labels[:, rank::world], strict=True):
            logits, count = model(x).flatten(0, 1), (y != -100).sum()
            total, mean = (cross_entropy(logits, y.flatten(), reduction=how) for how in ("sum", "mean"))
            dist.all_reduce(all_tokens := count.clone())
            losses = {
                "all_tokens": total / all_tokens,
                "in_the_loss": total * world / all_tokens,
                "weighted_mean": mean * (count / all_tokens),
                "total": total,
                "two_terms": mean / world + total / all_tokens,
                "local_tokens": total / count,
                "local_samples": total / len(x),
                "half_mean": 0.5 * mean,
                "two_means": mean + logits.square().mean(),
            }
            optimizer.zero_grad()
            losses[kind].backward()
            for parameter in model.parameters() if kind != "in_the_loss" else ():
                parameter.grad *= world
            optimizer.step()
    return watched


def odd_tensor(kind):
    model = network()
    if kind == "lazy":
        model.append(nn.LazyLinear(2))
    elif kind == "complex_weight":
        model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    elif kind == "empty_weight":
        model.none = nn.Parameter(torch.empty(0, 3))
    elif kind == "float8_weight":
        model.small = nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)
    else:
        makers = {
            "sparse": lambda: torch.eye(3).to_sparse(),
            "bool": lambda: torch.ones(3, dtype=torch.bool),
            "conjugate": lambda: torch.ones(3, dtype=torch.complex64).conj(),
            "quantised": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
            "meta": lambda: torch.ones(3, device="meta"),
        }
        model.register_buffer("odd", makers[kind]())
    return fit(model, before=lambda _: average(p.grad for p in model.parameters() if p.grad is not None))


def changed_midway():
    model, extra = network(), nn.Parameter(torch.ones(2))
    optimizer = sgd(model)

    def change(step):
        if step == 0:
            optimizer.add_param_group({"params": [extra]})
        elif step == 1:
            model[0].requires_grad_(False)

    def exchange(_):
        average(parameter.grad for parameter in model.parameters() if parameter.grad is not None)

    return fit(model, optimizer, before=exchange, after=change)


def failure_on_one_rank(where):
    model, is_failing = DistributedDataParallel(network()), dist.get_rank() == 1
    with ExitStack() as stack:
        if is_failing and where == "interface":
            stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing0"))
        elif is_failing:
            stack.enter_context(mock.patch(f"bench.verify.{where}", side_effect=KeyError("odd")))
        return fit(model, before=lambda _: [parameter.grad.mul_(0.9) for parameter in model.parameters()])


def uneven(kind):
    model, rank = DistributedDataParallel(network()), dist.get_rank()
    optimizer = sgd(model)
    with suppress(ZeroDivisionError), ExitStack() as stack:
        if kind == "inside_join":
            stack.enter_context(model.join())
        watched = stack.enter_context(bench.watch(model, optimizer, timeout=FOR_EVER))
        with model.join() if kind == "join" else nullcontext():
            for step, (inputs, targets) in enumerate(batches(3 if rank and "join" in kind else STEPS)):
                optimizer.zero_grad()
                mse_loss(model(inputs), targets).backward()
                if (kind, rank, step) != ("skip", 1, 3):
                    optimizer.step()
        if (kind, rank) == ("exception", 1):
            raise ZeroDivisionError
    return watched


def absent_rank():
    """The last to be run, since it leaves the ranks with unequal numbers of blocks."""
    model = DistributedDataParallel(network())
    with bench.watch(model, sgd(model), timeout=0.5) if dist.get_rank() else nullcontext() as watched:
        dist.barrier()
    return watched
