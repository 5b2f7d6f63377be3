"""One rank's life: join the others, attach the model, train, and report."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from bench.backends.base import KeepsResiduals, Site
from bench.backends.tensors import trainable
from bench.errors import RunFailure
from bench.launch.callbacks import company_for
from bench.launch.emulated.network import Network
from bench.launch.placement import take_device
from bench.launch.processes import Outbox
from bench.launch.spec import RunSpec
from bench.records import TRACE, Finding, Status, StepRow, Verdict, append_steps
from bench.report.trace import write_trace
from bench.state.tensors import assign, host_bytes, is_dense
from bench.system.allocator import keep_freed_memory
from bench.system.collectives import all_gather_json, using_group
from bench.system.process_groups import COLLECTIVE_TIMEOUT, calm_event_threads, finalize_mpi, new_group
from bench.training.journal import Journal
from bench.training.loop import train
from bench.training.parts import Parts
from bench.training.rank_state import RankState
from bench.training.saving import Checkpointer, RunState, carry_on, save_model
from bench.training.stopwatch import Stopwatch
from bench.verify.bounds import COMPRESSIONS, Promise, unit_roundoff
from bench.verify.checker import Checker
from bench.verify.reference import Reference
from bench.workloads.data import Batch
from bench.workloads.feed import feed


@dataclass(frozen=True)
class Learned:
    """Fields of the record, sent as soon as they are known so that a later failure keeps them."""

    fields: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    row: StepRow
    share: float  # of the run that is done


@contextmanager
def joined(spec: RunSpec, site: Site, rank: int) -> Iterator[None]:
    world = len(site.worker_hosts)
    store: dist.Store
    if site.store_port:
        listener = None if rank else site.store_descriptor
        store = dist.TCPStore(
            site.addresses[0], site.store_port, world, not rank, COLLECTIVE_TIMEOUT, master_listen_fd=listener
        )
    else:
        store = dist.FileStore(str(site.scratch / "store"), world)
    os.environ["GLOO_SOCKET_IFNAME"] = site.side_interface
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    calm_event_threads()
    side = dist.group.WORLD
    os.environ["GLOO_SOCKET_IFNAME"] = site.interface  # for the backend's own groups
    if spec.backend.plug_in:  # its collectives take the default group, which must be on the real link
        dist.group.WORLD = new_group(spec.placement.transport)
    with using_group(side):
        yield
    if spec.placement.transport == "mpi":
        finalize_mpi()


def work(spec: RunSpec, site: Site, network: Network | None, folder: Path, rank: int, send: Outbox) -> None:
    """Only rank 0 uses `folder`."""
    config, workload, parts = spec.config, spec.workload, spec.parts(rank)
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    take_device(config, workload, spec.placement.uuid_of(rank))
    workload.open()
    # Early, because it may fork, which is unsafe once the backends' threads run.
    pinned = config.pin_memory and bool(site.gpus)
    data = feed(workload, parts.plan, parts.wiring.ranks, config.loader_workers, pinned)
    with joined(spec, site, rank):
        _train(spec, parts, data, network, folder, rank, send)


def _train(
    spec: RunSpec,
    parts: Parts,
    data: Iterator[Batch],
    network: Network | None,
    folder: Path,
    rank: int,
    send: Outbox,
) -> None:
    config, workload = spec.config, spec.workload
    print(f"rank {rank} of {config.world_size} joined, with {config.threads} thread(s)")
    _refuse_unequal_steps(parts.plan.total_steps)

    def learn(**fields: Any) -> None:
        if rank == 0:
            send(Learned(fields))

    def deliver(rows: list[StepRow]) -> None:
        if rank == 0:
            append_steps(folder, rows)
            send(Progress(rows[-1], parts.plan.progress(rows[-1].step + 1)))

    def found(finding: Finding) -> None:
        learn(verdict=Verdict.DIFFERENT, finding=finding)

    model = workload.build_model(config.seed)
    rank_state = RankState(model, workload, parts.wiring.ranks, config.reduction == "exact")
    if rank:
        _scramble(model, rank)
    with ExitStack() as stack:
        checker = None
        if config.check != "none":
            checker = stack.enter_context(
                Checker(model, rank_state, _reference(spec), parts.wiring.ranks, found)
            )
        journal = Journal(parts.plan, Stopwatch(model, workload.device, send.entering))
        journal.listeners.append(deliver)
        company = company_for(spec, model, rank_state, journal, network, folder, send, learn)
        optimizer = spec.recipe.build_optimizer(trainable(model))
        replica = stack.enter_context(parts.attach(model, optimizer, parts.wiring))
        rank_state.attributes.ignore_added_hooks()
        lossy = cast(KeepsResiduals, replica) if spec.backend.keeps_residuals else None
        if checker:
            checker.watch(replica.optimizer, lossy.residuals if lossy else tuple)
            company.callbacks.append(checker)
            company.stateful["checker"] = checker
        state = RunState(model, replica, lossy.memory if lossy else dict, company.stateful, rank_state)
        if parts.plan.first_step:
            carry_on(state, parts, workload, folder, send)
        if config.checkpoint_every:
            company.callbacks.append(Checkpointer(state, journal, folder, config.checkpoint_every))
        started = time.perf_counter()
        train(parts, workload, replica, data, company.schedule, company.callbacks, journal)
        seconds = time.perf_counter() - started
        send.entering("end")
        ends = all_gather_json([_peak_memory(), all(bool(p.isfinite().all()) for p in trainable(model))])
        diverged = journal.diverged or not all(finite for _, finite in ends)
        learn(training_seconds=seconds, peak_memory_bytes=max(peak for peak, _ in ends))
        conclusion = vars(checker.conclude(diverged)) if checker else {"notes": []}
        learn(**conclusion | {"notes": conclusion["notes"] + rank_state.notes})
    traces = all_gather_json(journal.stopwatch.on_the_wall_clock())
    print("diverged" if diverged else "finished training")
    if rank == 0:
        write_trace(folder / TRACE, traces)
        learn(weights_sha256=weights_sha256(model))
        if config.save_model and not diverged:
            save_model(model, folder)
        if not diverged and not workload.timeline:
            learn(test_accuracy=workload.accuracy(model, len(workload.data.test), True, on_batch=send))
        if not (workload.timeline or config.adaptive_batch):
            learn(timeline=journal.stopwatch.timeline(config.batch_size))
        learn(status=Status.DIVERGED if diverged else Status.OK)


def _scramble(model: nn.Module, rank: int) -> None:
    """So that a backend that fails to broadcast the weights is found out.

    Another seed would also change what no backend sends, such as a random table in a plain attribute.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1 and is_dense(parameter):
            assign(parameter, parameter.detach().roll(rank))


def _refuse_unequal_steps(own: int) -> None:
    steps = all_gather_json(own)
    if dist.get_rank() == 0 and (least := min(steps)) < (most := max(steps)):
        raise RunFailure(
            f"rank {steps.index(least)}'s data gives {least} steps and rank {steps.index(most)}'s {most}, so "
            f"one would wait for ever. Give every rank the same data, or set steps={least}"
        )


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(host_bytes(parameter).data)
    return digest.hexdigest()


def _reference(spec: RunSpec) -> Reference:
    """What the config promises. Neither the fault nor the parts that it replaced are in here."""
    config = spec.config
    promise = Promise(
        dtype=spec.workload.dtype,
        ranks=config.world_size,
        divisor=spec.plan.divisor,
        exact=config.reduction == "exact",
        compressed_to=COMPRESSIONS[config.backend.compression],
        error_feedback=spec.backend.keeps_residuals,
        # At rank 2 torch uses Gram-Schmidt, which loses orthogonality on a gradient of rank 1.
        projects=spec.backend.keeps_residuals and config.backend.powersgd_rank != 2,
        traffic=spec.backend.traffic(config.ranks_per_node),
        product_roundoff=_product_roundoff(spec),
        over_tcp=spec.placement.transport == "gloo",
    )
    every_step = config.check == "every_step"
    return Reference(
        spec.workload, spec.plan, spec.recipe, promise, config.seed, every_step, config.expected_causes
    )


def _product_roundoff(spec: RunSpec) -> float:
    if not spec.placement.gpus:
        return 0
    if spec.workload.autocast:
        return unit_roundoff(spec.workload.autocast)
    return unit_roundoff(torch.float16) if spec.config.tf32 else 0  # TF32 has as many digits


def _peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
