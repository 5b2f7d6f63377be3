"""What one worker process of a run does: it takes a device, joins the others, trains, and reports.

It adds callbacks to the trainer's own: the verifier, and those that change a link or a rank's pace.
"""

import gc
import hashlib
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bench import records
from bench.config.changes import PaceChange
from bench.config.links import LinkChange
from bench.harness.backend_state import BackendState
from bench.harness.callback import Callback
from bench.harness.trainer import CallbackFactory, Trainer
from bench.harness.workloads.paced import PacedModel
from bench.harness.workloads.plan import Step
from bench.harness.workloads.workload import feed, take_device
from bench.launch.deployment import Deployment, process_group
from bench.launch.emulation import Network
from bench.launch.network_test import name_slow_hosts
from bench.launch.processes import WorkerPipe
from bench.launch.spec import RunSpec
from bench.parallel.rank_order import reference_order
from bench.parallel.transport.workers import Task
from bench.records import Status, may_drift
from bench.report.speed import write_trace
from bench.system.collectives import all_gather_object, barrier
from bench.system.heap import keep_freed_memory
from bench.system.tensors import host_bytes, mapped
from bench.verify.bounds import COMPRESSIONS, Reduction
from bench.verify.replay.verifier import RunVerifier


def run_worker(spec: RunSpec, deployment: Deployment, folder: Path, rank: int, send: WorkerPipe) -> None:
    """Train as one rank. Only rank 0 uses `folder`, since the other hosts may not have it."""
    spec = spec.for_process(rank)
    config, workload = spec.config, spec.workload
    trained = spec.inject(spec)
    gc.freeze()  # or the launcher's garbage would be freed here, and taken off this rank's memory
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    take_device(config, workload, spec.placement.uuid_of(rank))
    workload.open()
    # The loader comes early, because it may fork, which is unsafe once the backends' threads run.
    pinned = config.pin_memory and bool(deployment.gpus)
    batches = (batch for step in trained.plan.steps() for batch in trained.passes(step))
    data = feed(workload, batches, config.loader_workers, pinned)
    spec.backend.load(workload.device.name)
    with process_group(spec, deployment, rank) as own_connections:
        print(f"rank {rank} of {config.world_size} joined, with {config.threads} thread(s)")
        callbacks = callbacks_for(spec, deployment.network, own_connections)
        trainer = Trainer(trained, callbacks, folder, send, spec.time_scale)
        if isinstance(trainer.model, PacedModel):
            trainer.model.time_scale = spec.time_scale
        # These exchange within the passes or the update.
        if (spec.sharding.stage or may_drift(vars(config.backend))) and workload.device.name == "cpu":
            trainer.stopwatch.time_waits(dist.Work, Task)
        trainer.fit(data)
        traces = all_gather_object(trainer.stopwatch.on_the_wall_clock())
        print("diverged" if trainer.diverged else "finished training")
        if rank == 0:
            write_trace(folder / records.TRACE, traces)
        if rank == 0 or spec.sharding.shards_parameters:
            _report_results(trainer)
        name_slow_hosts(spec, folder, trainer.record, send)


def _report_results(trainer: Trainer) -> None:
    """Record the weights' hash, the accuracy and the status. With sharded parameters, all ranks must call."""
    spec, config, workload = trainer.spec, trainer.spec.config, trainer.spec.workload
    saves = config.save_model and not trainer.diverged and dist.get_rank() == 0
    held = dict(trainer.model.named_parameters())
    digest = hashlib.sha256()
    weights = {}  # whole, by the ids of the parameters that the model holds
    for name, weight in trainer.gatherer.parameters():
        digest.update(host_bytes(weight).data)
        if saves:
            weights[id(held[name])] = weight
    trainer.record(weights_sha256=digest.hexdigest())
    if saves:
        state = trainer.model.state_dict(keep_vars=True)
        content = io.BytesIO()
        torch.save(mapped(lambda tensor: weights.get(id(tensor), tensor).detach().cpu(), state), content)
        records.write_atomically(trainer.folder / records.MODEL, content.getvalue())
    if not trainer.diverged and not workload.timeline:
        trainer.record(test_accuracy=trainer.accuracy(len(workload.data.test), test=True))
    if not (workload.timeline or config.adaptive_batch or spec.sharding.scatters):
        trainer.record(timeline=trainer.stopwatch.timeline(config.batch_size))
    trainer.record(status=Status.DIVERGED if trainer.diverged else Status.OK)


def callbacks_for(
    spec: RunSpec, network: Network | None, own_connections: Collection[str]
) -> Iterator[CallbackFactory]:
    """Yield a factory for each callback, in the order in which the trainer calls them.

    `spec` is as prepared, without its fault. What is sent on `own_connections` is not the backend's.
    """
    config, plan = spec.config, spec.plan
    if spec.link_changes or spec.pace_changes:
        yield lambda trainer: _Changes(list(spec.link_changes), spec.pace_changes, network, trainer.model)
    if config.check != "none":
        yield partial(
            RunVerifier, spec=spec, reduction=_declared_reduction(spec), own_connections=own_connections
        )
    if (spec.backend.factory or spec.backend.is_method) and (config.checkpoint_every or plan.first_step):
        yield partial(BackendState, factory=spec.backend.factory)


def _declared_reduction(spec: RunSpec) -> Reduction:
    """Return all that the verifier learns of the backend."""
    config, backend = spec.config, spec.backend
    return Reduction(
        dtype=spec.workload.dtype,
        ranks=config.world_size,
        divisor=spec.plan.divisor,
        exact=config.reduction == "exact",
        order=reference_order(config.ranks_per_node, config.reduction),
        keeps_order=spec.engine_config.ordered,
        compressed_to=COMPRESSIONS[config.backend.compression],
        error_feedback=backend.error_feedback,
        # At rank 2 torch uses Gram-Schmidt, which loses orthogonality on a gradient of rank 1.
        projects=config.backend.name == "ddp_powersgd" and config.backend.powersgd_rank != 2,
        largest_share=config.backend.ratio if config.backend.kind == "topk" else None,
        outer=spec.engine_config.outer if config.backend.kind == "local_sgd" else None,
        is_undefined=config.backend.lossy,
        traffic=backend.traffic(config.ranks_per_node),
        negotiates=backend.negotiates,
        over_tcp=spec.placement.transport == "gloo",
        may_overflow=config.autocast == "float16",
        sharding=spec.sharding,
    )


@dataclass
class _Changes(Callback):
    """Changes an emulated link's rate, or slows a paced rank down, from the step that the config names."""

    coming_links: list[LinkChange]  # in order
    paces: Sequence[PaceChange]  # likewise
    network: Network | None
    model: nn.Module

    def before_step(self, step: Step) -> bool:
        # After a resume, those of earlier steps are due too.
        while self.network and self.coming_links and self.coming_links[0].step <= step.index:
            link = self.coming_links.pop(0)
            if dist.get_rank() == 0:
                self.network.shape(link.host, link.bits_per_second)
            barrier()
        for pace in self.paces:
            if pace.step <= step.index and pace.rank == dist.get_rank():
                assert isinstance(self.model, PacedModel)
                self.model.slowness = pace.times
        return False
