"""Record the timeline that a paced run replays."""

import torch

from bench.config.schema import Config
from bench.launch.allocator import keep_freed_memory
from bench.lifetime import in_child
from bench.progress import tell
from bench.workloads.paced import Timeline, record_timeline
from bench.workloads.plan import Plan
from bench.workloads.workload import Workload

# One recording serves all the runs of a sweep, or they would not be doing the same work.
_recorded: dict[tuple[object, ...], Timeline] = {}


def timeline_for(config: Config, workload: Workload, plan: Plan) -> Timeline:
    batch = plan.step(0).batches[0]

    def record() -> Timeline:
        torch.set_num_threads(config.threads)
        keep_freed_memory()
        model, tensors = workload.build_model(config.seed), workload.load(batch)
        return record_timeline(model, lambda: workload.loss(model, tensors), len(batch.indices))

    images = workload.images
    work = (config.model, images.shape, images.classes, len(batch.indices), config.dtype, config.threads)
    if work not in _recorded:
        tell(f"Recording the timeline of {config.model.name}")
        _recorded[work] = in_child(record)
    return _recorded[work].at(config.paced_speed) if config.paced_speed else _recorded[work]
