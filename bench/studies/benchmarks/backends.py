"""These parts set the tuned backends against their rivals. DDP gets the best of several bucket sizes."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import psutil
import torch

from bench.launch.deployment import Launcher
from bench.parallel import limits
from bench.parallel.byteps.transport import session
from bench.records.benchmark import Figure
from bench.records.timeline import Timeline
from bench.studies.benchmarks.launching import interleaved, launch, measured, ratios, spec_of, step_seconds

_EMULATED = "launcher=emulated backend.colocate=true"
_DDPS = ("backend=ddp", "backend=ddp backend.bucket_mb=4", "backend=ddp backend.bucket_mb=1")
_BUCKETED, _BYTEPS = "backend=bucketed", "backend=byteps"
_WITH_SERVERS = "backend=byteps servers=8"
_SERIAL = "backend=serial nodes=1"
_IDLE_SECONDS = 5


def loopback(rounds: int, model: str, steps: int, bucket_sizes: int) -> Iterator[Figure]:
    """Compare the steps of two ranks on loopback. DDP tries the first `bucket_sizes` of 25, 4 and 1 MiB."""
    variants = (*_DDPS[:bucket_sizes], _BUCKETED, _BYTEPS)
    seconds = step_seconds(f"model={model} steps={steps}", variants, rounds)
    ddp = seconds[_best_ddp(seconds)]
    yield Figure(f"{model}: bucketed's step over DDP's", ratios(seconds[_BUCKETED], ddp), at_most=1)
    yield Figure(f"{model}: byteps's step over DDP's", ratios(seconds[_BYTEPS], ddp))


def crossing(rounds: int, model: str, speed: int, mbit: int, loop_steps: int) -> Iterator[Figure]:
    """Measure what crossing the barrier gains on four emulated hosts that are paced at `speed`."""
    line = f"{_EMULATED} model={model} paced=true paced_speed={speed} link={mbit}mbit steps=9 nodes=4"
    targets = {_BUCKETED: 0.83, _BYTEPS: 0.83, _WITH_SERVERS: 0.93, f"{_WITH_SERVERS} check=none": 0.93}
    seconds = step_seconds(line, (_SERIAL, *_DDPS, *targets), rounds)
    ddp = _best_ddp(seconds)
    for variant in (ddp, *targets):
        efficiency = ratios(seconds[_SERIAL], seconds[variant])
        yield Figure(f"{_name(variant)}: efficiency", efficiency, at_least=targets.get(variant))
    for variant in targets:
        least = 1.2 if variant in (_BUCKETED, _BYTEPS) else None
        gain = ratios(seconds[ddp], seconds[variant])
        yield Figure(f"{_name(variant)}: speed over DDP's", gain, at_least=least)

    timeline = spec_of(line).workload.timeline
    assert timeline, "a paced run has a timeline"
    best = least_step(timeline, limits.ring([1] * 4) * 8 / (mbit * 1e6) / limits.PAYLOAD_SHARE)
    gain = [step / best for step in seconds[ddp]]
    yield Figure("the best order of sending, in theory: speed over DDP's", gain)
    yield from _by_the_wall_clock(line, loop_steps, rounds, ddp, _BUCKETED, _BYTEPS, _WITH_SERVERS)


def computing(rounds: int, model: str, batch_size: int, loop_steps: int) -> Iterator[Figure]:
    """Compare two hosts that really compute, on a link over which the exchange takes as long as that."""
    work = f"model={model} batch_size={batch_size}"
    alone = launch(f"{work} {_SERIAL} steps=8")
    assert alone.memory_needed, "a finished run has it"
    mbit = round(8 * alone.memory_needed.gradients / measured(alone.step_seconds) / 1e6)
    yield Figure("the links' Mbit/s", [mbit], ".0f")
    line = f"{_EMULATED} {work} nodes=2 link={mbit}mbit"
    seconds = step_seconds(f"{line} steps=14", (*_DDPS, _BUCKETED), rounds)
    ddp = _best_ddp(seconds)
    yield Figure("bucketed: speed over DDP's", ratios(seconds[ddp], seconds[_BUCKETED]), at_least=1.15)
    yield from _by_the_wall_clock(line, loop_steps, rounds, ddp, _BUCKETED)


def within_nodes(rounds: int, mb: int, ranks: int) -> Iterator[Figure]:
    """Measure what `bucketed` gains by summing within each of two nodes first."""
    line = f"launcher=emulated link=100mbit model=payload model.mb={mb} nodes=2 nproc_per_node={ranks}"
    ddp, ours = step_seconds(f"{line} steps=7", ("backend=ddp", _BUCKETED), rounds).values()
    what = f"{mb} MB from 2 nodes of {ranks} ranks: bucketed's speed over DDP's"
    yield Figure(what, ratios(ddp, ours), at_least=1.55)


def wire(rounds: int, mb: int, hosts: int) -> Iterator[Figure]:
    """Measure what `byteps` gains from as many server hosts as there are workers."""
    line = f"launcher=emulated link=200mbit model=payload model.mb={mb} nodes={hosts} servers={hosts} steps=7"
    targets = {"backend=allreduce": 1.42, "backend=byteps_optimizer": 1.6}
    seconds = step_seconds(line, (_BYTEPS, *targets), rounds)
    for rival, least in targets.items():
        what = f"{mb} MB from {hosts} workers, with {hosts} server hosts: byteps's speed over"
        yield Figure(f"{what} {_name(rival)}'s", ratios(seconds[rival], seconds[_BYTEPS]), at_least=least)


def exact_over_native(rounds: int, model: str, global_batch: int, steps: int) -> Iterator[Figure]:
    line = f"model={model} global_batch={global_batch} steps={steps} batch_size=8 lr=0.01"
    exact, native = step_seconds(line, ("reduction=exact", "reduction=native"), rounds).values()
    yield Figure(f"{model}: step time, exact over native", ratios(exact, native))


def idle(rounds: int) -> Iterator[Figure]:
    """Measure the CPU time that a BytePS worker and its server take while nothing is exchanged."""
    spec, launcher = spec_of("backend=byteps nodes=1"), Launcher()
    launcher.build(spec)
    found: list[Any] = []
    for _ in range(rounds):
        with launcher.deploy(spec) as deployment:
            deployment.run(_rest, deployment.scratch, 60, found.append)
    for role in ("worker", "server"):
        shares = [message[role] for message in found]
        yield Figure(f"an idle BytePS {role}, in percent of a core", shares, ".1f", at_most=2)


def _rest(rank: int, send: Callable[[object], None]) -> None:
    with session() as link:
        link.start_sum(torch.ones(10), "warm").wait()
        worker = psutil.Process()
        siblings = psutil.Process(worker.ppid()).children()
        (server,) = (process for process in siblings if process.environ().get("DMLC_ROLE") == "server")
        for process in (worker, server):
            process.cpu_percent()  # starts the count
        time.sleep(_IDLE_SECONDS)
        send({"worker": worker.cpu_percent(), "server": server.cpu_percent()})


def least_step(timeline: Timeline, seconds_per_byte: float) -> float:
    """Return the shortest step that any order of sending the gradients allows.

    From a layer's use to its next use lie its way to the loss and back, and the exchange of its gradient.
    The layers before it are ready later and needed sooner, so their exchange lies in that stretch too.
    """
    layers = sorted(timeline.layers, key=lambda layer: -layer.turn)
    return max(
        sum(later.forward + later.backward for later in layers[place:])
        + seconds_per_byte * sum(4 * math.prod(earlier.shape) for earlier in layers[: place + 1])
        for place in range(len(layers))
    )


def _best_ddp(seconds: Mapping[str, Sequence[float]]) -> str:
    ddps = [variant for variant in _DDPS if variant in seconds]
    return min(ddps, key=lambda ddp: median(ratios(seconds[ddp], seconds[ddps[0]])))


def _by_the_wall_clock(line: str, steps: int, rounds: int, ddp: str, *others: str) -> Iterator[Figure]:
    """Confirm the gains on whole training loops without checks, in which no clock ever stops.

    A loop is long, so it gets a third of the rounds. Its first steps keep the barrier.
    """
    line += f" check=none steps={steps}"
    rounds = max(1, rounds // 3)
    loops = interleaved(lambda variant: launch(f"{line} {variant}").training_seconds, (ddp, *others), rounds)
    for variant in others:
        what = f"{_name(variant)}: speed over DDP's by the wall clock"
        yield Figure(what, ratios(loops[ddp], loops[variant]))


def _name(variant: str) -> str:
    """Put a variant's overrides into words, such as "ddp with bucket_mb=4"."""
    name = variant.removeprefix("backend=").replace("servers=8", "with 4 server hosts")
    return name.replace(" check=", " and check=").replace(" backend.", " with ")
