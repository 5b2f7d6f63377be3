"""Compare the first step with one pass over its batch, in a child, before the ranks take their memory."""

import os

import torch

from bench.errors import format_error
from bench.harness.workloads.workload import take_device
from bench.launch.spec import RunSpec
from bench.records import WholeBatch
from bench.system.fork import in_child
from bench.verify.whole_batch import compare_with_whole_batch

# The runs of a sweep mostly have one first step.
_known: dict[str, WholeBatch] = {}


def whole_batch(spec: RunSpec) -> WholeBatch | None:
    """None where there is nothing to compare, or nothing is to be checked."""
    config, workload, step = spec.config, spec.workload, spec.plan.step(0)
    if config.check == "none" or workload.timeline or len(step.batches) == 1:
        return None

    def compare() -> WholeBatch:
        for stream in (1, 2):  # the ranks' logs will have what the model prints
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        take_device(config, workload, spec.placement.uuid_of(0))
        workload.open()
        return compare_with_whole_batch(workload, step, config.seed)

    batches = sorted((batch.position, batch.seed, batch.indices.tolist()) for batch in step.batches)
    work = (config.model, config.loss, config.seed, config.dtype, config.augment, config.dataset, spec.code)
    if (key := repr((work, workload.data.sha256, workload.device.name, batches))) not in _known:
        try:
            _known[key] = in_child(compare)
        except Exception as error:  # such as a model that has no loss in eval mode. It may still train
            return WholeBatch(step.samples, None, f"it failed with {format_error(error).rstrip('.')}")
    return _known[key]


def note_on(found: WholeBatch | None) -> list[str]:
    if not (found and found.reason):
        return []
    one_pass = f"one pass over all its {found.samples:,} samples"
    if found.error is None:
        return [f"The first step was not compared with {one_pass}: {found.reason}."]
    far = f"{100 * found.error:.3g}%" if found.error < 9 else f"{100 * found.error:,.0f}%"
    return [f"The first step's gradient is {far} away from that of {one_pass}: {found.reason}."]
