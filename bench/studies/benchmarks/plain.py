"""A plain script on emulated hosts, under DDP or `bench.parallelize`, as in examples/two_lines.py.

Two cores cannot compute for four hosts, so it trains a run's paced stand-in. Its loop knows nothing else of
the harness: not the links' rate, the allocator's settings or the number of steps that are to come.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import bench
from bench.harness.workloads.paced import PacedModel
from bench.launch.deployment import Launcher
from bench.launch.spec import RunSpec
from bench.records.timeline import Timeline


def train(timeline: Timeline, steps: int, backend: str, bucket_mb: float | None) -> list[float]:
    """Be one rank of the script, and return the time at which each step began. `bucket_mb` is DDP's."""
    dist.init_process_group("gloo")
    model: nn.Module = PacedModel(timeline, torch.float32)
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    if backend == "ddp":
        ddp = nn.parallel.DistributedDataParallel
        model = ddp(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    else:
        model, optimizer = bench.parallelize(model, optimizer, backend=backend)

    starts = []
    for _ in range(steps):
        starts.append(time.perf_counter())
        model(torch.zeros(timeline.samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
    # Reading the weights completes the last update, which the other ranks need this one for.
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    dist.barrier()
    return starts


def launch_script(spec: RunSpec) -> list[list[float]]:
    """Run the script with the hosts, timeline, steps and backend of a run. Return each rank's steps' starts.

    The ranks are forked, which saves each the import of torch. They get torchrun's variables, and gloo is
    told the emulated card, since an emulated host's name does not lead to it.
    """
    timeline, config = spec.workload.timeline, spec.config
    assert timeline, "it is a paced run"
    assert set(config.ranks_per_node) == {1}, "each host has one rank"
    starts: list[Any] = []
    with Launcher().deploy(spec) as deployment:

        def be_rank(rank: int, send: Callable[[object], None]) -> None:
            os.environ.update(
                MASTER_ADDR=deployment.addresses[0],
                MASTER_PORT=str(deployment.free_port),
                WORLD_SIZE=str(config.world_size),
                RANK=str(rank),
                GROUP_RANK=str(rank),
                LOCAL_WORLD_SIZE="1",
                LOCAL_RANK="0",
            )
            send(train(timeline, spec.plan.total_steps, config.backend.name, config.backend.bucket_mb))

        deployment.run(be_rank, deployment.scratch, config.timeout, starts.append)
    return starts
