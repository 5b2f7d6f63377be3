"""One worker process: take a device, join the others, train, and report."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import records
from bench.launch.callbacks import callbacks_for
from bench.launch.deployment import Deployment
from bench.launch.placement import take_device
from bench.launch.processes import WorkerPipe
from bench.launch.spec import RunSpec
from bench.records import Status
from bench.report.trace import write_trace
from bench.state.tensors import host_bytes
from bench.system.allocator import keep_freed_memory
from bench.system.collectives import all_gather_object, using_group
from bench.system.process_groups import COLLECTIVE_TIMEOUT, calm_event_threads, finalize_mpi, new_group
from bench.training.trainer import Trainer
from bench.workloads.data import mapped
from bench.workloads.feed import feed


def run_worker(spec: RunSpec, deployment: Deployment, folder: Path, rank: int, send: WorkerPipe) -> None:
    """Only rank 0 uses `folder`."""
    spec, config, workload = spec.for_process(rank), spec.config, spec.workload
    trained = spec.inject(spec)
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    take_device(config, workload, spec.placement.uuid_of(rank))
    workload.open()
    # Early, because it may fork, which is unsafe once the backends' threads run.
    pinned = config.pin_memory and bool(deployment.gpus)
    data = feed(workload, trained.plan, spec.ranks, config.loader_workers, pinned)
    with process_group(spec, deployment, rank):
        print(f"rank {rank} of {config.world_size} joined, with {config.threads} thread(s)")
        trainer = Trainer(trained, callbacks_for(spec, deployment.network), folder, send)
        model = trainer.fit(data)
        traces = all_gather_object(trainer.stopwatch.on_the_wall_clock())
        print("diverged" if trainer.diverged else "finished training")
        if rank == 0:
            write_trace(folder / records.TRACE, traces)
            _report_results(trainer, model)


@contextmanager
def process_group(spec: RunSpec, deployment: Deployment, rank: int) -> Iterator[None]:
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
    side = dist.group.WORLD
    os.environ["GLOO_SOCKET_IFNAME"] = deployment.interface  # for the backend's groups
    if spec.backend.factory:  # its collectives take the default group, which must be on the real link
        dist.group.WORLD = new_group(spec.placement.transport)
    with using_group(side):
        yield
    if spec.placement.transport == "mpi":
        finalize_mpi()


def _report_results(trainer: Trainer, model: nn.Module) -> None:
    config, workload = trainer.spec.config, trainer.spec.workload
    trainer.record(weights_sha256=weights_sha256(model))
    if config.save_model and not trainer.diverged:
        content = io.BytesIO()
        torch.save(mapped(Tensor.cpu, model.state_dict()), content)
        records.write_atomically(trainer.folder / records.MODEL, content.getvalue())
    if not trainer.diverged and not workload.timeline:
        trainer.record(
            test_accuracy=workload.accuracy(model, len(workload.data.test), True, trainer.reporter)
        )
    if not (workload.timeline or config.adaptive_batch):
        trainer.record(timeline=trainer.stopwatch.timeline(config.batch_size))
    trainer.record(status=Status.DIVERGED if trainer.diverged else Status.OK)


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(host_bytes(parameter).data)
    return digest.hexdigest()
