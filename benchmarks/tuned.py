"""The tuned backends against DDP."""

from functools import partial

from bench.analysis.statistics import ratio
from benchmarks.costs import ROUNDS, STEPS
from benchmarks.harness import interleaved, launch, report

TARGETS = {"convnet": {"bucketed": 0.95, "byteps": 1.0}, "resnet18": {"bucketed": 1.0, "byteps": 1.15}}


def loopback(rounds):
    """Step time over DDP's, two ranks on loopback"""
    for model, targets in TARGETS.items():
        line = f"model={model} steps={STEPS[model]}"
        variants = {backend: partial(launch, f"{line} backend={backend}") for backend in ("ddp", *targets)}
        runs = interleaved(variants, rounds * ROUNDS[model])
        seconds = {backend: [record.step_seconds for record in records] for backend, records in runs.items()}
        for backend, target in targets.items():
            report(f"{model}: {backend}", ratio(seconds[backend], seconds["ddp"]), at_most=target)
