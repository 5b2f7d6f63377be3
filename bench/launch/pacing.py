"""Record the timeline that a paced run replays."""

import torch

from bench.config.schema import Config
from bench.harness.workloads.paced import record_timeline
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.workload import Workload, take_device
from bench.records.timeline import Timeline
from bench.system.allocator import keep_freed_memory
from bench.system.fork import in_child
from bench.system.progress import print_stderr

# One recording serves all the runs of a sweep, or they would not be doing the same work.
# For each workload, its timelines by `paced_speed`.
_known: dict[str, dict[float | None, Timeline]] = {}


def timeline_for(config: Config, workload: Workload, plan: Plan, gpu: str | None) -> Timeline:
    batch = plan.step(0).batches[0]

    def record() -> Timeline:
        torch.set_num_threads(config.threads)
        keep_freed_memory()
        take_device(config, workload, gpu)
        workload.open()
        model, tensors = workload.build_model(config.seed), workload.on_device(workload.load(batch))
        samples = len(batch.indices)
        return record_timeline(model, lambda: workload.loss(model, tensors), samples, workload.device)

    speeds, speed = _speeds(config, len(batch.indices)), config.paced_speed
    if not (speeds if speed else None in speeds):
        print_stderr(f"Recording the timeline of {config.model.name}")
        speeds[None] = in_child(record)
    if speed and speed not in speeds:
        speeds[speed] = next(iter(speeds.values())).at(speed)
    return speeds[speed]


def remember(config: Config, timeline: Timeline) -> None:
    """Take a run's timeline from elsewhere: from rank 0's host, or from before a resume."""
    _speeds(config, timeline.samples)[config.paced_speed] = timeline


def _speeds(config: Config, samples: int) -> dict[float | None, Timeline]:
    data = (config.dataset.name, config.dataset.shape, config.dataset.classes, samples)
    custom = (config.dataset.factory, config.dataset.args, config.loss)
    kernels = (
        config.device,
        config.dtype,
        config.threads,
        config.deterministic,
        config.tf32,
        config.autocast,
    )
    return _known.setdefault(repr((config.model, data, custom, kernels)), {})
