"""These parts set the tuned backends against their rivals. DDP gets the best of several bucket sizes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import psutil
import torch

from bench.launch.deployment import Launcher
from bench.parallel.byteps.transport import session
from bench.records.benchmark import Figure
from bench.report.statistics import estimate
from bench.studies.benchmarks.launching import interleaved, launch, measured, ratios, spec_of, step_seconds

_EMULATED = "launcher=emulated backend.colocate=true"
_DDPS = ("backend=ddp", "backend=ddp backend.bucket_mb=4", "backend=ddp backend.bucket_mb=1")
_BUCKETED, _BYTEPS = "backend=bucketed", "backend=byteps"
_SERIAL = "backend=serial nodes=1"
_IDLE_SECONDS = 5


def loopback(rounds: int, model: str, steps: int, bucket_sizes: int) -> Iterator[Figure]:
    """Compare the steps of two ranks on loopback. DDP tries the first `bucket_sizes` of 25, 4 and 1 MiB."""
    variants = (*_DDPS[:bucket_sizes], _BUCKETED, _BYTEPS)
    seconds = step_seconds(f"model={model} steps={steps}", variants, rounds)
    ddp = seconds[_best_ddp(seconds)]
    ours = ratios(seconds[_BUCKETED], ddp)
    yield Figure(f"{model}: bucketed's step over DDP's", ours)
    # A loss is detectable only if the whole interval lies above 1.
    yield Figure(f"{model}: the low end of its interval", [estimate(ours).low], ".3f", at_most=1)
    yield Figure(f"{model}: byteps's step over DDP's", ratios(seconds[_BYTEPS], ddp))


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

    # A whole training loop without checks, in which no clock ever stops, confirms that. It is long, so it
    # gets a third of the rounds.
    def loop(variant: str) -> float | None:
        return launch(f"{line} check=none steps={loop_steps} {variant}").training_seconds

    theirs, ours = interleaved(loop, (ddp, _BUCKETED), max(1, rounds // 3)).values()
    yield Figure("bucketed: speed over DDP's by the wall clock", ratios(theirs, ours))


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
        name = rival.removeprefix("backend=")
        what = f"{mb} MB from {hosts} workers, with {hosts} server hosts: byteps's speed over"
        yield Figure(f"{what} {name}'s", ratios(seconds[rival], seconds[_BYTEPS]), at_least=least)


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


def _best_ddp(seconds: Mapping[str, Sequence[float]]) -> str:
    ddps = [variant for variant in _DDPS if variant in seconds]
    return min(ddps, key=lambda ddp: median(ratios(seconds[ddp], seconds[ddps[0]])))
