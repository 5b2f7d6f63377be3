"""The tuned backends against DDP, and against the wire."""

import math
import time
from functools import partial
from statistics import median

import psutil
import torch

from bench.launch.deployment import deploy_locally
from bench.parallel import limits
from bench.parallel.byteps.session import session
from benchmarks.costs import ROUNDS, STEPS
from benchmarks.figures import Figure, ratios
from benchmarks.harness import interleaved, launch, spec_of

_EMULATED = "launcher=emulated backend.colocate=true model=resnet18"
_PACED = f"{_EMULATED} paced=true paced_speed=24 link=400mbit steps=9"
_DDPS = ("backend=ddp", "backend=ddp backend.bucket_mb=4", "backend=ddp backend.bucket_mb=1")
_LONG_RUN = 30


def _step_seconds(line, variants, rounds):
    runs = interleaved({variant: partial(launch, f"{line} {variant}") for variant in variants}, rounds)
    return {variant: [record.step_seconds for record in records] for variant, records in runs.items()}


def _best_ddp(seconds):
    ddps = [variant for variant in _DDPS if variant in seconds]
    return min(ddps, key=lambda ddp: median(ratios(seconds[ddp], seconds[ddps[0]])))


def _name(variant):
    name = variant.removeprefix("backend=").replace("servers=8", "with 4 server hosts")
    return name.replace(" check=", " and check=").replace(" backend.", " with ")


def _by_the_wall_clock(line, ddp, others, rounds):
    """Whole training loops without checks, where no clock can stop. Their first steps have the barrier."""
    line += f" check=none steps={_LONG_RUN}"
    runs = interleaved({v: partial(launch, f"{line} {v}") for v in (ddp, *others)}, max(1, rounds // 3))
    loops = {variant: [record.training_seconds for record in records] for variant, records in runs.items()}
    for variant in others:
        yield Figure(
            f"{_name(variant)}: speed over DDP's by the wall clock", ratios(loops[ddp], loops[variant])
        )


def _least_step(timeline, seconds_per_byte):
    """From a layer's use to its next use lie its way to the loss and back, and the exchange of its gradient.

    The layers before it are ready later and needed sooner, so their exchange lies in that stretch too.
    """
    layers = sorted(timeline.layers, key=lambda layer: -layer.turn)
    return max(
        sum(later.forward + later.backward for later in layers[place:])
        + seconds_per_byte * sum(4 * math.prod(earlier.shape) for earlier in layers[: place + 1])
        for place in range(len(layers))
    )


def loopback(rounds):
    """Step time over DDP's at its best bucket size, two ranks on loopback"""
    for model, ddps in (("convnet", _DDPS[:1]), ("resnet18", _DDPS[:2])):  # convnet fills one bucket
        ours = ("backend=bucketed", "backend=byteps")
        seconds = _step_seconds(f"model={model} steps={STEPS[model]}", (*ddps, *ours), rounds * ROUNDS[model])
        best = _best_ddp(seconds)
        yield Figure(
            f"{model}: bucketed's step over DDP's", ratios(seconds[ours[0]], seconds[best]), at_most=1
        )
        yield Figure(f"{model}: byteps's step over DDP's", ratios(seconds[ours[1]], seconds[best]))


def crossing(rounds):
    """ResNet-18 paced at 24 samples/s on 4 emulated hosts with 400 Mbit/s links"""
    serial, ours = "backend=serial nodes=1", ("backend=bucketed", "backend=byteps")
    with_servers = ("backend=byteps servers=8", "backend=byteps servers=8 check=none")
    seconds = _step_seconds(f"{_PACED} nodes=4", (serial, *_DDPS, *ours, *with_servers), rounds)
    best = _best_ddp(seconds)
    targets = {best: None} | dict.fromkeys(ours, 0.83) | dict.fromkeys(with_servers, 0.93)
    for variant, target in targets.items():
        efficiency = ratios(seconds[serial], seconds[variant])
        yield Figure(f"{_name(variant)}: efficiency", efficiency, at_least=target)
    for variant in (*ours, *with_servers):
        gain = ratios(seconds[best], seconds[variant])
        yield Figure(f"{_name(variant)}: speed over DDP's", gain, at_least=1.2 if variant in ours else None)
    timeline = spec_of(f"{_PACED} nodes=4").workload.timeline
    least = _least_step(timeline, limits.ring([1] * 4) * 8 / 400e6 / limits.PAYLOAD_SHARE)
    yield Figure("the best order of sending, in theory: speed over DDP's", [s / least for s in seconds[best]])
    yield from _by_the_wall_clock(f"{_PACED} nodes=4", best, (*ours, with_servers[0]), rounds)


def computing(rounds):
    """ResNet-18, really computed, on 2 emulated hosts whose link takes as long as the compute"""
    alone = launch("model=resnet18 batch_size=128 backend=serial nodes=1 steps=8")
    mbit = round(8 * alone.memory_needed.gradients / alone.step_seconds / 1e6)
    yield Figure("the links' Mbit/s", [mbit], ".0f")
    line, ours = f"{_EMULATED} batch_size=128 nodes=2 link={mbit}mbit steps=14", "backend=bucketed"
    seconds = _step_seconds(line, (*_DDPS, ours), rounds)
    best = _best_ddp(seconds)
    yield Figure("bucketed: speed over DDP's", ratios(seconds[best], seconds[ours]), at_least=1.15)
    yield from _by_the_wall_clock(line, best, [ours], rounds)


def within_nodes(rounds):
    """8 MB from 2 emulated nodes of 4 ranks, on 100 Mbit/s links"""
    line = "launcher=emulated link=100mbit model=payload model.mb=8 nodes=2 nproc_per_node=4 steps=7"
    seconds = _step_seconds(line, ("backend=ddp", "backend=bucketed"), rounds)
    what = "8 MB from 2 nodes of 4 ranks: bucketed's speed over DDP's"
    yield Figure(what, ratios(*seconds.values()), at_least=1.55)


def wire(rounds):
    """16 MB from 4 workers, with 4 server hosts, on emulated 200 Mbit/s links"""
    line = "launcher=emulated link=200mbit model=payload model.mb=16 nodes=4 servers=4 steps=7"
    targets = {"backend=allreduce": 1.42, "backend=byteps_optimizer": 1.6}
    seconds = _step_seconds(line, ("backend=byteps", *targets), rounds)
    for other, target in targets.items():
        what = f"16 MB from 4 workers, with 4 server hosts: byteps's speed over {_name(other)}'s"
        yield Figure(what, ratios(seconds[other], seconds["backend=byteps"]), at_least=target)


def idle(rounds):
    """CPU used in five idle seconds, in percent of a core"""
    spec = spec_of("backend=byteps nodes=1")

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
        yield Figure(f"an idle BytePS {role}, in percent of a core", [share], ".1f", at_most=2)
