"""One rank's life: join the others, attach the model, train, and report."""

import hashlib
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from bench.backends.base import KeepsResiduals, Site
from bench.checks.bounds import Promise
from bench.checks.checker import Checker
from bench.checks.reference import Reference
from bench.gloo import calm_event_threads
from bench.launch.job import Job
from bench.launch.processes import Send
from bench.peers import gather_json
from bench.records import Finding, Status, StepRow, Verdict, append_steps
from bench.training.journal import Journal
from bench.training.loop import Unobserved, train
from bench.workloads.feed import feed


@dataclass(frozen=True)
class Learned:
    """Fields of the record, sent as soon as they are known so that a later failure keeps them."""

    fields: dict[str, Any]


def join(site: Site, rank: int, timeout: float) -> None:
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(site.scratch / "store"), len(site.worker_addresses)),
        rank=rank,
        world_size=len(site.worker_addresses),
        # Longer than the launcher's, whose message is the clearer one.
        timeout=timedelta(seconds=2 * timeout),
    )
    calm_event_threads()


def work(job: Job, site: Site, folder: Path, rank: int, send: Send) -> None:
    config, workload, parts = job.config, job.workload, job.parts(rank)
    torch.set_num_threads(config.threads)
    # First, because it may fork, which is unsafe once the backends' threads run.
    data = feed(workload, parts.plan, parts.wiring.ranks, config.loader_workers, config.pin_memory)
    join(site, rank, config.timeout)
    print(f"rank {rank} of {config.world_size} joined, with {config.threads} thread(s)")

    def tell(message: object) -> None:
        if rank == 0:
            send(message)

    def deliver(rows: list[StepRow]) -> None:
        if rank == 0:
            append_steps(folder, rows)
            send(rows[-1])

    def found(finding: Finding) -> None:
        tell(Learned({"verdict": Verdict.DIFFERENT, "finding": finding}))

    # Each rank starts from other weights, so that a backend that fails to broadcast is found out.
    model = workload.build_model(config.seed + rank)
    journal = Journal(parts.plan, deliver)
    with ExitStack() as stack:
        checker = None
        if config.check != "none":
            checker = stack.enter_context(Checker(model, _reference(job), parts.wiring.ranks, found))
        optimizer = job.recipe.build_optimizer(model.parameters())
        replica = stack.enter_context(parts.attach(model, optimizer, parts.wiring))
        if checker:
            residuals = cast(KeepsResiduals, replica).residuals if job.backend.keeps_residuals else tuple
            checker.watch(replica.optimizer, residuals)
        started = time.perf_counter()
        train(parts, workload, replica, data, job.recipe.clip, checker or Unobserved(), journal)
        seconds = time.perf_counter() - started
        ends = gather_json([_peak_memory(), all(bool(p.isfinite().all()) for p in model.parameters())])
        diverged = journal.diverged or not all(finite for _, finite in ends)
        tell(Learned({"training_seconds": seconds, "peak_memory_bytes": max(peak for peak, _ in ends)}))
        if checker:
            tell(Learned(vars(checker.conclude(diverged))))
    dist.barrier()
    print("diverged" if diverged else "finished training")
    if rank == 0:
        send(Learned({"weights_sha256": weights_sha256(model)}))
        if not diverged:
            send(Learned({"test_accuracy": workload.test_accuracy(model, on_batch=lambda: send(None))}))
        send(Learned({"status": Status.DIVERGED if diverged else Status.OK}))


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().reshape(-1).numpy().data)
    return digest.hexdigest()


def _reference(job: Job) -> Reference:
    """What the config promises. Neither the fault nor the parts that it replaced are in here."""
    config = job.config
    promise = Promise(
        dtype=job.workload.dtype,
        ranks=config.world_size,
        divisor=job.plan.divisor,
        exact=config.reduction == "exact",
        half_precision=config.backend.compression == "fp16",
        error_feedback=job.backend.keeps_residuals,
        traffic=job.backend.traffic(config.ranks_per_node),
    )
    every_step = config.check == "every_step"
    return Reference(
        job.workload, job.plan, job.recipe, promise, config.seed, every_step, config.expected_causes
    )


def _peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
