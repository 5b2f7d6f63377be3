"""Turns a config into a spec that can start. All bad input is found here, before any worker exists."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch

from bench.config.schema import Config
from bench.errors import BadInput, Inapplicable
from bench.harness.adaptdl import prepare_adaptdl
from bench.harness.faults.catalogue import injection
from bench.harness.preflight import preflight
from bench.harness.preflight.crossing import obstacle_in_model
from bench.harness.recipe import Reach, Recipe
from bench.harness.workloads.data import Data
from bench.harness.workloads.datasets import load_data
from bench.harness.workloads.plan import AdaptivePlan, Plan
from bench.harness.workloads.samplers import LoaderPlan, validate_sampler
from bench.harness.workloads.workload import Workload
from bench.launch.emulation import try_emulation
from bench.launch.layout import Cluster, lay_out, machines_of
from bench.launch.pacing import timeline_for
from bench.launch.placement import place
from bench.launch.spec import RunSpec
from bench.parallel.barrier import LAST_START
from bench.parallel.registry import Backend, backend_for
from bench.system.gpus import visible_gpus
from bench.system.scratch import SHARED_MEMORY

# A loader's process holds two batches ready, and one more is in use.
_BATCHES_IN_FLIGHT = 3
# The first crossing is replayed, which spoils the next step's time too. The run's last has the barrier.
_STEPS_TO_TIME_ONE = LAST_START + 4


def prepare(
    config: Config,
    loaded: dict[str, Data] | None = None,
    cluster: Cluster | None = None,
    rank: int = 0,
) -> RunSpec:
    """Return the spec of a run of our own loop, or raise `BadInput`.

    `loaded` keeps the data for the other runs of a sweep. `cluster` names the launcher that started the
    ranks, and gives each one's machine. The user's code is tried on the GPU of `rank`, which must be here.
    """
    launcher, machines = machines_of(config, cluster)
    validate_sampler(config)
    torch.set_num_threads(1)  # the user's code may compute here, and a thread pool does not survive a fork

    # Choose the devices.
    placement = place(config, launcher, machines, backend_for(config).single_process)
    gpu = placement.uuid_of(rank)

    # Make what is to be trained, and try it.
    loaded = {} if loaded is None else loaded
    key = repr((config.dataset, config.data_dir, gpu))
    if key not in loaded:
        loaded[key] = load_data(config.dataset, config.data_dir, gpu)
    workload = Workload.of(config, loaded[key], on_gpu=bool(placement.gpus))
    backend = backend_for(config, [each.uuid for each in placement.gpus])
    if not visible_gpus():
        backend.load("cpu")  # once, for the trial and all ranks
    plan = _plan(config, len(workload.data.train))
    recipe = Recipe.of(config, plan.progress)
    if config.statistics == "adaptdl":
        prepare_adaptdl(config, recipe)
    workload, recipe, code = preflight(config, workload, backend, recipe, plan, gpu)
    _validate_workload(config, workload, backend)

    layout = lay_out(config, backend, placement, plan.total_steps)
    _validate_shared_memory(config, workload, max(config.ranks_per_node) if cluster else len(machines))

    # A paced run trains a stand-in for the model.
    if config.paced and not workload.timeline and not config.dry_run:
        timeline = timeline_for(config, workload, plan, gpu)
        workload = workload.paced(timeline, in_blocks=backend.sharding.shards_parameters)

    layout["engine_config"] = replace(
        layout["engine_config"],
        find_unused=workload.architecture.sometimes_unused,
        writes_parameters=workload.architecture.writes_parameters,
        exact_terms=plan.divisor if config.reduction == "exact" else None,
        broadcast_weights=workload.timeline is None,  # a stand-in's weights start as zeros
    )
    spec = RunSpec(**layout, workload=workload, plan=plan, recipe=recipe, engine=backend.engine, code=code)
    spec = _with_crossing(spec, gpu)
    spec = replace(spec, inject=injection(spec))
    if spec.links and not config.dry_run:
        try_emulation()
    return spec


def free_shared_memory() -> int:
    """Return the bytes that are free in /dev/shm."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0


def _plan(config: Config, samples: int) -> Plan:
    if config.sampler != "seeded":
        return LoaderPlan.of(config, samples)
    return (AdaptivePlan if config.adaptive_batch else Plan).of(config, samples)


def _validate_workload(config: Config, workload: Workload, backend: Backend) -> None:
    """Refuse a model that the backend cannot take, and tests that the workload cannot give."""
    architecture = workload.architecture
    if config.backend.name == "ddp_powersgd" and architecture.has_scalars:
        raise Inapplicable(
            f"backend={config.backend.name} cannot take a parameter without an axis. Give it the shape (1,)."
        )
    is_ours_and_varies = architecture.sometimes_unused and not architecture.is_external
    if is_ours_and_varies and not (backend.takes_unused or config.paced):
        raise Inapplicable(
            f"backend={config.backend.name} cannot take model={config.model.name}: its ranks use different "
            "parameters, and all must send the same gradients. backend=zero can."
        )
    if config.test_every and (config.paced or workload.timeline or not len(workload.data.test)):
        raise BadInput(f"test_every={config.test_every:g} needs a real model and test samples. Leave it out.")


def _validate_shared_memory(config: Config, workload: Workload, ranks: int) -> None:
    """Refuse loader workers whose batches, for so many ranks on this machine, would overfill /dev/shm."""
    batch = config.batch_size * prod(workload.data.shape) * workload.dtype.itemsize
    needed = ranks * config.loader_workers * _BATCHES_IN_FLIGHT * batch
    free = free_shared_memory()
    if needed > free:
        raise BadInput(
            f"loader_workers={config.loader_workers} needs {needed / 1e6:,.1f} MB of /dev/shm, which has "
            f"{free / 1e6:,.1f} free. Enlarge it (docker run --shm-size=1g), or use loader_workers=0."
        )


def _with_crossing(spec: RunSpec, gpu: str | None) -> RunSpec:
    """Return the spec with leave to cross the barrier between steps, or with the reason why not.

    Whether crossing pays is measured as it runs. `gpu` is for the model's trial.
    """
    choice = spec.config.backend.cross_barrier
    if not spec.backend.can_cross_barrier:
        return spec
    if choice is False:
        return replace(spec, why_barrier="backend.cross_barrier=false")
    reason = next(_futile(spec), None) if choice == "auto" else None
    reason = reason or next(_obstacles(spec, gpu), None)
    if reason is None:
        options = replace(spec.engine_config, cross_barrier=True, always_cross=choice is True)
        return replace(spec, engine_config=options)
    if choice is True:
        raise Inapplicable(f"backend.cross_barrier=true cannot be kept: {reason}. Use auto, or change that.")
    return replace(spec, why_barrier=reason)


def _futile(spec: RunSpec) -> Iterator[str]:
    """Yield the reasons why crossing, though safe, would gain nothing."""
    reason = spec.engine_config.why_crossing_is_futile(on_gpu=bool(spec.placement.gpus))
    if reason:
        yield reason
    if spec.plan.total_steps < _STEPS_TO_TIME_ONE:
        yield f"with fewer than {_STEPS_TO_TIME_ONE} steps, it may be that none could be timed"


def _obstacles(spec: RunSpec, gpu: str | None) -> Iterator[str]:
    """Yield the reasons why crossing would change the result, with the costly trial last."""
    config, recipe, workload = spec.config, spec.recipe, spec.workload
    need_all = {
        f"clip={config.clip}": config.clip and not (spec.backend.slices and spec.engine_config.ordered),
        "autocast=float16": config.autocast == "float16",
        "reduction=exact": config.reduction == "exact",
        "adaptive_batch=true": config.adaptive_batch,
        f"lr_scaling={config.lr_scaling}": recipe.needs_norms,
        f"statistics={config.statistics}": config.statistics != "needed",
        str(recipe.optimizer_factory): recipe.reach == Reach.MODEL,
    }
    for setting, is_set in need_all.items():
        if is_set:
            yield f"{setting} needs the whole gradient before any update"
    if workload.architecture.sparse:
        yield "sparse gradients are exchanged as the backward pass ends"
    if workload.architecture.writes_parameters:
        yield "the model writes to its parameters in the forward pass"
    if workload.is_external or recipe.optimizer_factory:
        reason = obstacle_in_model(spec, gpu)
        if reason:
            yield reason
