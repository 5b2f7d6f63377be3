"""One worker process: take a device, join the others, train, and report."""

import gc
import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from bench import records
from bench.harness.trainer import Trainer
from bench.harness.workloads.feed import feed
from bench.harness.workloads.workload import take_device
from bench.launch.callbacks import callbacks_for
from bench.launch.deployment import Deployment
from bench.launch.processes import WorkerPipe
from bench.launch.slowdown import name_slow_hosts
from bench.launch.spec import RunSpec
from bench.records import Status
from bench.report.trace import write_trace
from bench.system.allocator import keep_freed_memory
from bench.system.collectives import all_gather_object, using_group
from bench.system.process_groups import COLLECTIVE_TIMEOUT, calm_event_threads, finalize_mpi, new_group
from bench.system.tensors import host_bytes
from bench.system.tensors.batches import mapped
from bench.verify.harness.traffic import sent_by_connection


def run_worker(spec: RunSpec, deployment: Deployment, folder: Path, rank: int, send: WorkerPipe) -> None:
    """Only rank 0 uses `folder`."""
    spec, config, workload = spec.for_process(rank), spec.config, spec.workload
    trained = spec.inject(spec)
    gc.freeze()  # or the launcher's garbage would be freed here, and taken off this rank's memory
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    take_device(config, workload, spec.placement.uuid_of(rank))
    workload.open()
    # Early, because it may fork, which is unsafe once the backends' threads run.
    pinned = config.pin_memory and bool(deployment.gpus)
    batches = (batch for step in trained.plan.steps() for batch in trained.passes(step))
    data = feed(workload, batches, config.loader_workers, pinned)
    spec.backend.load(workload.device.name)
    with process_group(spec, deployment, rank) as own_connections:
        print(f"rank {rank} of {config.world_size} joined, with {config.threads} thread(s)")
        trainer = Trainer(trained, callbacks_for(spec, deployment.network, own_connections), folder, send)
        trainer.fit(data)
        traces = all_gather_object(trainer.stopwatch.on_the_wall_clock())
        print("diverged" if trainer.diverged else "finished training")
        if rank == 0:
            write_trace(folder / records.TRACE, traces)
        if rank == 0 or spec.sharding.shards_parameters:
            _report_results(trainer)
        name_slow_hosts(spec, folder, trainer.record, send)


@contextmanager
def process_group(spec: RunSpec, deployment: Deployment, rank: int) -> Iterator[set[str]]:
    """Join the other ranks. It gives the connections that were open before the backend had any."""
    world, port = len(deployment.worker_hosts), deployment.store_port
    store: dist.Store
    if port:
        listener = None if rank else deployment.store_descriptor
        store = dist.TCPStore(
            deployment.addresses[0], port, world, not rank, COLLECTIVE_TIMEOUT, master_listen_fd=listener
        )
    else:
        store = dist.FileStore(str(deployment.scratch / "store"), world)
    os.environ["GLOO_SOCKET_IFNAME"] = deployment.side_interface
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    calm_event_threads()
    side, own_connections = dist.group.WORLD, set(sent_by_connection())
    os.environ["GLOO_SOCKET_IFNAME"] = deployment.interface  # for the backend's groups
    if spec.backend.uses_default_group:
        dist.group.WORLD = new_group(spec.placement.transport)
    with using_group(side):
        yield own_connections
    if spec.placement.transport == "mpi":
        finalize_mpi()


def _report_results(trainer: Trainer) -> None:
    """Collective, where the parameters are sharded."""
    spec, config, workload = trainer.spec, trainer.spec.config, trainer.spec.workload
    saves = config.save_model and not trainer.diverged and dist.get_rank() == 0
    digest, weights, held = hashlib.sha256(), {}, dict(trainer.model.named_parameters())
    for name, weight in trainer.gatherer.parameters():
        digest.update(host_bytes(weight).data)
        if saves:
            weights[id(held[name])] = weight
    trainer.record(weights_sha256=digest.hexdigest())
    if saves:
        _save_model(trainer, weights)
    if not trainer.diverged and not workload.timeline:
        trainer.record(test_accuracy=trainer.accuracy(len(workload.data.test), test=True))
    if not (workload.timeline or config.adaptive_batch or spec.sharding.scatters):
        trainer.record(timeline=trainer.stopwatch.timeline(config.batch_size))
    trainer.record(status=Status.DIVERGED if trainer.diverged else Status.OK)


def _save_model(trainer: Trainer, weights: Mapping[int, Tensor]) -> None:
    """`weights` are whole, by the ids of the parameters that the model holds."""
    state, content = trainer.model.state_dict(keep_vars=True), io.BytesIO()
    torch.save(mapped(lambda held: weights.get(id(held), held).detach().cpu(), state), content)
    records.write_atomically(trainer.folder / records.MODEL, content.getvalue())
