"""Records the timeline that a paced run replays, and keeps it for the other runs of a sweep.

One recording must serve them all, or they would not be doing the same work.
"""

import torch

from bench.config.schema import Config
from bench.harness.preflight.child import in_trial
from bench.harness.workloads.paced import record_timeline
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.workload import Workload
from bench.records.timeline import Timeline
from bench.system.console import print_stderr
from bench.system.heap import keep_freed_memory

# For each workload, its timelines by `paced_speed`.
_known: dict[str, dict[float | None, Timeline]] = {}


def timeline_for(config: Config, workload: Workload, plan: Plan, gpu: str | None) -> Timeline:
    """Return the model's timeline at `paced_speed`. The first call records it in a child, on `gpu`."""
    batch = plan.step(0).batches[0]
    samples = len(batch.indices)

    def record() -> Timeline:
        torch.set_num_threads(config.threads)
        keep_freed_memory()
        model = workload.build_model(config.seed)
        tensors = workload.on_device(workload.load(batch))
        return record_timeline(model, lambda: workload.loss(model, tensors), samples, workload.device)

    speeds, speed = _speeds(config, samples), config.paced_speed
    # Any timeline can be scaled to a given speed, but only a recording has this machine's own.
    if not speeds or (speed is None and None not in speeds):
        print_stderr(f"Recording the timeline of {config.model.name}")
        speeds[None] = in_trial(config, workload, gpu, record)
    if speed and speed not in speeds:
        speeds[speed] = next(iter(speeds.values())).at(speed)
    return speeds[speed]


def remember(config: Config, timeline: Timeline) -> None:
    """Take a run's timeline from elsewhere: from rank 0's host, or from before a resume."""
    _speeds(config, timeline.samples)[config.paced_speed] = timeline


def _speeds(config: Config, samples: int) -> dict[float | None, Timeline]:
    """Return the known timelines of the work that `config` asks for, by their speed."""
    dataset = config.dataset
    data = (dataset.name, dataset.shape, dataset.classes, dataset.factory, dataset.args, samples)
    types = (config.dtype, config.tf32, config.autocast)
    kernels = (config.device, config.threads, config.deterministic)
    return _known.setdefault(repr((config.model, config.loss, data, types, kernels)), {})
