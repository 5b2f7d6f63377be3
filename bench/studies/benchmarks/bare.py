"""The baseline: a bare DDP or FSDP script. It shares only the model, the data and the process settings.

usage: python -m bench.studies.benchmarks.bare MODEL STEPS
"""

import json
import os
import pickle
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bench
from bench.harness.workloads import formats
from bench.harness.workloads.models import MODELS, find_blocks
from bench.system.collectives import calm_event_threads
from bench.system.gpus import NO_GPUS, choose_kernels, use_gpu
from bench.system.heap import keep_freed_memory

T = TypeVar("T")
# A sample's shape, the number of samples, and a function from indices to their inputs and labels.
BareData = tuple[tuple[int, ...], int, Callable[[Tensor], tuple[Tensor, Tensor]]]
WARM_UP = 3


def _digits() -> BareData:
    digits, _ = formats.read_idx_set("mnist", Path(formats.__file__).parent / "mnist_sample")
    pixels = torch.tensor(digits.pixels).view(-1, 1, 28, 28)
    labels = torch.tensor(digits.labels)

    def load(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return pixels[chosen].float().div_(255).sub_(0.1307).div_(0.3081), labels[chosen]

    return (1, 28, 28), len(labels), load


@dataclass(frozen=True)
class BareScript:
    """The script's settings. The defaults are those of a run."""

    model: str
    steps: int
    ranks: int = 2
    batch: int = 32
    classes: int = 10
    lr: float = 0.05
    data: Callable[[], BareData] = _digits
    gpus: Sequence[str] = ()  # by UUID, one for each rank
    backend: str = "ddp"  # or one of those of `bench.parallelize`
    is_sharded: bool = False

    def launch(self) -> dict[str, float]:
        """Train, and return the slowest rank's step times and the largest peak memory."""
        return fork_ranks(self.ranks, lambda rank, store: _train(self, rank, store))


def _train(script: BareScript, rank: int, store: str) -> dict[str, float]:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    keep_freed_memory()
    if script.gpus:
        use_gpu(script.gpus[rank])
        choose_kernels(deterministic=True, strictly=False, tf32=False)
    else:
        os.environ.update(NO_GPUS)
    device, transport = ("cuda", "nccl") if script.gpus else ("cpu", "gloo")
    torch.manual_seed(1234)
    dist.init_process_group(transport, init_method=store, rank=rank, world_size=script.ranks)
    calm_event_threads()

    shape, samples, load = script.data()
    model = MODELS[script.model].build(shape, script.classes).to(device)
    if script.is_sharded:
        mesh = init_device_mesh(device, (script.ranks,))
        for module in (*map(model.get_submodule, find_blocks(model)), model):
            fully_shard(module, mesh=mesh)
    elif script.backend == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=script.lr)
    if script.backend != "ddp":
        model, optimizer = bench.parallelize(model, optimizer, script.backend)

    seconds = []
    for step in range(script.steps):
        if step == WARM_UP:
            warm = _time_once_idle(device)
        chosen = torch.randint(samples, [script.batch])
        started = time.perf_counter()
        inputs, labels = load(chosen)
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    # On a GPU a step returns before its work is done, so there only the wall clock means anything.
    wall = (_time_once_idle(device) - warm) / (script.steps - WARM_UP)

    peak = 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())))
    largest = torch.tensor([peak, wall, *seconds[WARM_UP:]], dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    peak, wall, *seconds = largest.tolist()
    dist.destroy_process_group()
    return {"peak_memory_bytes": peak, "wall_seconds": wall, "step_seconds": statistics.median(seconds)}


def _time_once_idle(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def fork_ranks(count: int, work: Callable[[int, str], T]) -> T:
    """Call `work(rank, init_method)` in `count` processes, and return rank 0's result.

    They are forked, as Lockstep's workers are, so that both count the same pages as resident.
    """
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "result")

        def run(rank: int) -> None:
            result = work(rank, f"file://{scratch}/store")
            if rank == 0:
                saved.write_bytes(pickle.dumps(result))

        multiprocessing.start_processes(run, nprocs=count, start_method="fork")
        return cast(T, pickle.loads(saved.read_bytes()))


if __name__ == "__main__":
    print(json.dumps(BareScript(sys.argv[1], int(sys.argv[2])).launch()))
