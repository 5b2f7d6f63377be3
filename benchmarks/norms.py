"""What the gradient statistics add to a step."""

import time
from collections import defaultdict
from unittest import mock

from bench.harness.statistics import Statistics
from benchmarks.figures import Figure
from benchmarks.harness import launch_steps

LINE = "model=vgg16 dataset=synthetic batch_size=64 lr=0.002 statistics=always check=none steps=9"
LINE += " optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=1e-4"


def statistics(rounds):
    """VGG-16 at batch 64: a step's time over the same step's outside the statistics"""
    for name, layout in (("one rank", "nodes=1"), ("two ranks", "nodes=2")):
        what = f"VGG-16 on {name}: step time with the statistics over without"
        yield Figure(what, [_ratio(layout) for _ in range(rounds)], at_most=1.05)


def _ratio(layout):
    """Both sides come from the same steps: between launches a machine's drift would drown a few percent."""
    spent = defaultdict(float)

    def timed(method):
        def call(self, *arguments):
            started = time.thread_time()
            try:
                return method(self, *arguments)
            finally:
                spent["so far"] += time.thread_time() - started

        return call

    # The noise scale's column carries each step's seconds out of the worker.
    seconds = property(lambda self: spent.pop("so far"))
    changes = {"_see": timed(Statistics._see), "measure": timed(Statistics.measure), "noise_scale": seconds}
    with mock.patch.multiple(Statistics, **changes):
        steps = launch_steps(f"{LINE} {layout}").query("timed == 1")
    return steps["seconds"].sum() / (steps["seconds"] - steps["noise_scale"]).sum()
