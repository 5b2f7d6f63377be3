"""The tuned backends against DDP, and against the wire."""

import math
import time
from functools import partial

import psutil
import torch

from bench.backends import limits
from bench.backends.byteps.session import session
from bench.config.compose import compose
from bench.launch.deployment import deploy_locally
from bench.launch.prepare import prepare
from bench.report.statistics import estimate, ratio
from benchmarks.costs import ROUNDS, STEPS
from benchmarks.harness import interleaved, launch, report

TARGETS = {"convnet": {"bucketed": 0.95, "byteps": 1.0}, "resnet18": {"bucketed": 1.0, "byteps": 1.15}}
# Slow enough for two cores to move the bytes of eight hosts.
OVERLAP_MBIT = 200


def loopback(rounds):
    """Step time over DDP's at its better bucket size, two ranks on loopback"""
    for model, targets in TARGETS.items():
        line = f"model={model} steps={STEPS[model]}"
        ddps = (
            ["ddp"] if model == "convnet" else ["ddp", "ddp backend.bucket_mb=4"]
        )  # convnet fills one bucket
        variants = {backend: partial(launch, f"{line} backend={backend}") for backend in (*ddps, *targets)}
        runs = interleaved(variants, rounds * ROUNDS[model])
        seconds = {backend: [record.step_seconds for record in records] for backend, records in runs.items()}
        best = min(ddps, key=lambda ddp, seconds=seconds: ratio(seconds[ddp], seconds["ddp"]).median)
        for other in ddps[1:]:
            report(f"{model}: {other}, over its default buckets", ratio(seconds[other], seconds["ddp"]))
        for backend, target in targets.items():
            report(f"{model}: {backend}", ratio(seconds[backend], seconds[best]), at_most=target)


def wire(rounds):
    """16 MB from 4 workers, with 4 server hosts, on emulated 200 Mbit/s links"""
    line = "launcher=emulated link=200mbit model=payload model.mb=16 nodes=4 servers=4 steps=7"
    backends = ("byteps", "allreduce", "byteps_optimizer")
    runs = interleaved(
        {backend: partial(launch, f"{line} backend={backend}") for backend in backends}, rounds
    )
    seconds = {backend: [record.step_seconds for record in runs[backend]] for backend in backends}
    for backend in backends:
        report(f"{backend}: seconds a step", estimate(seconds[backend]))
    report(
        "byteps's speed over gloo all-reduce's", ratio(seconds["allreduce"], seconds["byteps"]), at_least=1.4
    )
    report(
        "byteps's speed over byteps_optimizer's",
        ratio(seconds["byteps_optimizer"], seconds["byteps"]),
        at_least=1.6,
    )


def overlap(rounds):
    """ResNet-50 paced on 8 emulated hosts, over forward + max(backward, wire time) + optimizer"""
    line = "model=resnet50 paced=true nodes=8 backend.colocate=true steps=6"
    line += f" launcher=emulated link={OVERLAP_MBIT}mbit"
    timeline = prepare(compose(["dataset.test_samples=0", *line.split()])).workload.timeline
    size = 4 * sum(math.prod(layer.shape) for layer in timeline.layers)
    wire_seconds = limits.ring([1] * 8) * size * 8 / (OVERLAP_MBIT * 1e6)
    backward = sum(layer.backward for layer in timeline.layers)
    speed = timeline.samples / timeline.seconds * backward / wire_seconds
    forward = (timeline.seconds - backward) * wire_seconds / backward
    print(f"  forward {forward:.2f} s; backward and wire time {wire_seconds:.2f} s each")
    variants = {b: partial(launch, f"{line} paced_speed={speed} backend={b}") for b in ("bucketed", "byteps")}
    for backend, records in interleaved(variants, max(1, rounds // 3)).items():
        shares = [r.step_seconds / (forward + wire_seconds + r.phases["optimizer"]["p50"]) for r in records]
        report(backend, estimate(shares), at_most=1.1)


def idle(rounds):
    """CPU used in five idle seconds, in percent of a core"""
    spec = prepare(compose(["backend=byteps", "nodes=1"]))

    def rest(rank, send):
        with session() as link:
            link.start_sum(torch.ones(10), "warm").wait()
            worker = psutil.Process()
            (server,) = (p for p in worker.parent().children() if p.environ().get("DMLC_ROLE") == "server")
            for process in (worker, server):
                process.cpu_percent()
            time.sleep(5)
            send({"worker": worker.cpu_percent(), "server": server.cpu_percent()})

    shares = {}
    with deploy_locally(spec) as deployment:
        deployment.run(rest, deployment.scratch, 60, shares.update)
    for role, share in shares.items():
        report(f"BytePS {role}", share, at_most=2, form=".1f")
