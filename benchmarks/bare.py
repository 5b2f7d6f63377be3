"""The baseline: a bare DDP or FSDP script, with the same model, data and process settings.

usage: python -m benchmarks.bare MODEL STEPS
"""

import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from bench.harness.workloads import idx
from bench.harness.workloads.blocks import find_blocks
from bench.harness.workloads.models import MODELS
from bench.system.allocator import keep_freed_memory
from bench.system.gpus import NO_GPUS, choose_kernels, use_gpu
from bench.system.process_groups import calm_event_threads

WARM_UP = 3


def _digits():
    digits, _ = idx.read_idx_set("mnist", Path(idx.__file__).parent / "mnist_sample")
    pixels, labels = torch.tensor(digits.pixels).view(-1, 1, 28, 28), torch.tensor(digits.labels)

    def load(chosen):
        return pixels[chosen].float().div_(255).sub_(0.1307).div_(0.3081), labels[chosen]

    return (1, 28, 28), len(labels), load


@dataclass(frozen=True)
class Workload:
    ranks: int = 2
    batch: int = 32
    classes: int = 10
    lr: float = 0.05
    data: Callable = _digits  # gives a sample's shape, their number, and a function from indices to a batch
    gpu: str | None = None  # for one rank
    is_sharded: bool = False


def train(rank, name, steps, workload, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    keep_freed_memory()
    if workload.gpu:
        use_gpu(workload.gpu)
        choose_kernels(deterministic=True, strictly=False, tf32=False)
    else:
        os.environ.update(NO_GPUS)
    device, transport = ("cuda", "nccl") if workload.gpu else ("cpu", "gloo")
    torch.manual_seed(1234)
    dist.init_process_group(transport, init_method=f"file://{store}", rank=rank, world_size=workload.ranks)
    calm_event_threads()
    shape, samples, load = workload.data()
    model = MODELS[name].build(shape, workload.classes).to(device)
    if workload.is_sharded:
        mesh = init_device_mesh(device, (workload.ranks,))
        for module in (*map(model.get_submodule, find_blocks(model)), model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=workload.lr)
    seconds = []
    for step in range(steps):
        if step == WARM_UP:
            warm = _once_the_gpu_is_done(workload)
        chosen = torch.randint(samples, [workload.batch])
        started = time.perf_counter()
        inputs, labels = load(chosen)
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    wall = (_once_the_gpu_is_done(workload) - warm) / (steps - WARM_UP)
    peak = 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())))
    slowest = torch.tensor([peak, wall, *seconds[WARM_UP:]], dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    peak, wall, *seconds = slowest.tolist()
    # On a GPU a step returns before its work is done, so only the wall clock means anything.
    results.put({"peak_memory_bytes": peak, "wall_seconds": wall, "step_seconds": statistics.median(seconds)})
    dist.destroy_process_group()


def _once_the_gpu_is_done(workload):
    if workload.gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def launch(name, steps, workload=Workload()):
    # Forked, as Lockstep's workers are, so that both count the same pages as resident.
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (name, steps, workload, f"{scratch}/store", results)
        ranks = [context.Process(target=train, args=(rank, *arguments)) for rank in range(workload.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    return results.get()


if __name__ == "__main__":
    print(json.dumps(launch(sys.argv[1], int(sys.argv[2]))))
