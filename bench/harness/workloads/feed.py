"""A rank's micro-batches as tensors, in the plan's order."""

from collections.abc import Iterable, Iterator

import torch
from torch.utils.data import DataLoader, Dataset

from bench.harness.workloads.data import Batch
from bench.harness.workloads.plan import MicroBatch
from bench.harness.workloads.workload import Workload
from bench.system.fork import die_with_parent


class _Batches(Dataset[Batch]):
    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def __getitem__(self, index: MicroBatch) -> Batch:
        return self._workload.load(index)


def feed(
    workload: Workload, batches: Iterable[MicroBatch], workers: int, pin_memory: bool
) -> Iterator[Batch]:
    """They are still on the host."""
    if not workers and not pin_memory:
        return map(workload.load, batches)
    loader = DataLoader(
        _Batches(workload),
        sampler=batches,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin_memory,
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=lambda _: die_with_parent(),
        generator=torch.Generator(),
    )
    return iter(loader)
