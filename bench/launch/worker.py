"""One rank's life: join the others, attach the model, train, and report."""

import hashlib
import os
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
from bench.launch.allocator import keep_freed_memory
from bench.launch.emulated.network import Network
from bench.launch.job import Job
from bench.launch.processes import Send
from bench.peers import gather_json
from bench.records import TRACE, Finding, Status, StepRow, Verdict, append_steps
from bench.report.trace import write_trace
from bench.training.journal import Journal
from bench.training.loop import Observer, Unobserved, train
from bench.training.stopwatch import Stopwatch
from bench.workloads.feed import feed
from bench.workloads.plan import Step


@dataclass(frozen=True)
class Learned:
    """Fields of the record, sent as soon as they are known so that a later failure keeps them."""

    fields: dict[str, Any]


class LinkChanger(Unobserved):
    def __init__(self, job: Job, network: Network) -> None:
        self._changes = job.link_changes
        self._network = network

    def before_step(self, step: Step) -> bool:
        due = [change for change in self._changes if change.step == step.index]
        if due:
            if dist.get_rank() == 0:
                for change in due:
                    self._network.shape(change.host, change.bits_per_second)
            dist.barrier()
        return False


def join(site: Site, rank: int, timeout: float) -> None:
    world = len(site.worker_hosts)
    os.environ["GLOO_SOCKET_IFNAME"] = site.side_interface
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(site.scratch / "store"), world),
        rank=rank,
        world_size=world,
        # Longer than the launcher's, whose message is the clearer one.
        timeout=timedelta(seconds=2 * timeout),
    )
    os.environ["GLOO_SOCKET_IFNAME"] = site.interface  # for the backend's own groups
    calm_event_threads()


def work(job: Job, site: Site, network: Network | None, folder: Path, rank: int, send: Send) -> None:
    config, workload, parts = job.config, job.workload, job.parts(rank)
    torch.set_num_threads(config.threads)
    keep_freed_memory()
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
    with ExitStack() as stack:
        checker = None
        if config.check != "none":
            checker = stack.enter_context(Checker(model, _reference(job), parts.wiring.ranks, found))
        journal = Journal(parts.plan, Stopwatch(model), deliver)
        optimizer = job.recipe.build_optimizer(model.parameters())
        replica = stack.enter_context(parts.attach(model, optimizer, parts.wiring))
        if checker:
            residuals = cast(KeepsResiduals, replica).residuals if job.backend.keeps_residuals else tuple
            checker.watch(replica.optimizer, residuals)
        observers: list[Observer] = [LinkChanger(job, network)] if network else []
        observers += [checker] if checker else []
        started = time.perf_counter()
        train(parts, workload, replica, data, job.recipe.clip, observers, journal)
        seconds = time.perf_counter() - started
        ends = gather_json([_peak_memory(), all(bool(p.isfinite().all()) for p in model.parameters())])
        diverged = journal.diverged or not all(finite for _, finite in ends)
        tell(Learned({"training_seconds": seconds, "peak_memory_bytes": max(peak for peak, _ in ends)}))
        if checker:
            tell(Learned(vars(checker.conclude(diverged))))
    traces = gather_json(list(journal.stopwatch.trace))
    print("diverged" if diverged else "finished training")
    if rank == 0:
        write_trace(folder / TRACE, traces)
        send(Learned({"weights_sha256": weights_sha256(model)}))
        if not diverged and not workload.timeline:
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
        # At rank 2 torch uses Gram-Schmidt, which loses orthogonality on a gradient of rank 1.
        projects=job.backend.keeps_residuals and config.backend.powersgd_rank != 2,
        traffic=job.backend.traffic(config.ranks_per_node),
    )
    every_step = config.check == "every_step"
    return Reference(
        job.workload, job.plan, job.recipe, promise, config.seed, every_step, config.expected_causes
    )


def _peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
