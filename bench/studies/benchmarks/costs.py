"""These parts measure what the harness, its checks and `bench.watch` add to a step and to its memory."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import bench
from bench.harness.statistics import Statistics
from bench.harness.workloads.models import MODELS
from bench.records.benchmark import Figure
from bench.studies.benchmarks import bare
from bench.studies.benchmarks.launching import (
    interleaved,
    launch,
    launch_command,
    launched,
    ratios,
    run_python,
    spec_of,
    step_seconds,
)
from bench.system.collectives import calm_event_threads

_WITH_STATISTICS = (
    "dataset=synthetic batch_size=64 lr=0.002 statistics=always check=none steps=9 "
    "optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=1e-4"
)
# `watch` checks the powers of two, so step 16 is checked and those from there to the end are not.
_WATCHED_STEPS, _LAST_CHECKED = 32, 16


def step_over_bare(rounds: int, backend: str, model: str, steps: int) -> Iterator[Figure]:
    """Set the step of a run with its default checks beside that of the bare script."""
    script = bare.BareScript(model, steps, is_sharded=backend == "fsdp")
    variants: dict[str, Callable[[], float | None]] = {
        "bare": lambda: script.launch()["step_seconds"],
        "ours": lambda: launch(f"backend={backend} model={model} steps={steps}").step_seconds,
    }
    seconds = interleaved(variants, rounds)
    what = f"{backend}, {model}: step time over the bare script's"
    yield Figure(what, ratios(seconds["ours"], seconds["bare"]), at_most=1.05)


def memory_over_bare(rounds: int, model: str, steps: int) -> Iterator[Figure]:
    """Set a worker's peak memory beside the bare script's. Each side gets a new interpreter."""
    command = ["-m", bare.__name__, model, str(steps)]
    theirs = [json.loads(run_python(command).output)["peak_memory_bytes"] for _ in range(rounds)]
    ours = [launch_command(f"model={model} steps={steps}").record.peak_memory_bytes for _ in range(rounds)]
    what = f"ddp, {model}: a worker's peak memory over the bare script's"
    yield Figure(what, ratios(ours, theirs), at_most=1.15)


def checks_in_a_command(rounds: int, steps: int) -> Iterator[Figure]:
    """Set a whole command, and its training loop, with checks beside the same without."""
    lines = (f"steps={steps} check={check}" for check in ("auto", "none"))
    checked, plain = interleaved({line: partial(launch_command, line) for line in lines}, rounds).values()
    commands = ratios((run.seconds for run in checked), (run.seconds for run in plain))
    yield Figure(f"a command of {steps:,} steps: time with checks over without", commands, at_most=1.15)
    loops = ([run.record.training_seconds for run in side] for side in (checked, plain))
    yield Figure("its training loop alone: time with checks over without", ratios(*loops))


def checks_in_a_step(rounds: int, steps: int) -> Iterator[Figure]:
    """Measure how far the checks leak into the reported step, whose clock stops for most of them."""
    checked, plain = step_seconds(f"steps={steps}", ("check=auto", "check=none"), rounds).values()
    yield Figure("the reported step time with checks over without", ratios(checked, plain), at_most=1.03)


def exact_over_native(rounds: int, model: str, global_batch: int, steps: int) -> Iterator[Figure]:
    line = f"model={model} global_batch={global_batch} steps={steps} batch_size=8 lr=0.01"
    exact, native = step_seconds(line, ("reduction=exact", "reduction=native"), rounds).values()
    yield Figure(f"{model}: step time, exact over native", ratios(exact, native))


def more_steps(rounds: int, backend: str, steps: int) -> Iterator[Figure]:
    """Measure how memory and disk grow in a run that is ten times as long."""
    lines = (f"backend={backend} steps={count}" for count in (steps, 10 * steps))
    short, long = interleaved({line: partial(launch_command, line) for line in lines}, rounds).values()
    after = f"after {10 * steps:,} steps over that after {steps:,}"
    peaks = ([run.record.peak_memory_bytes for run in side] for side in (long, short))
    yield Figure(f"{backend}: peak memory {after}", ratios(*peaks))
    sizes = ratios((run.disk for run in long), (run.disk for run in short))
    yield Figure(f"{backend}: size of the record and logs {after}", sizes)


def more_ranks(rounds: int) -> Iterator[Figure]:
    """Measure how a worker's memory grows with the number of ranks."""
    lines = (f"model=resnet18 batch_size=8 steps=4 nodes={nodes}" for nodes in (2, 8))
    few, many = interleaved({line: partial(launch, line) for line in lines}, rounds).values()
    peaks = ([record.peak_memory_bytes for record in side] for side in (many, few))
    yield Figure("ResNet-18: a worker's peak memory on 8 ranks over that on 2", ratios(*peaks))


def every_step_replayed(rounds: int) -> Iterator[Figure]:
    """Measure the memory of all processes under the most expensive check."""
    line = "model=resnet50 nodes=4 steps=4 optimizer=adamw check=every_step dataset.test_samples=0"
    what = "ResNet-50 with AdamW on 4 ranks, every step replayed: GB in all processes"
    yield Figure(what, [sum_of_peaks(line) / 1e9 for _ in range(rounds)], ".1f", at_most=12)


def sum_of_peaks(line: str) -> int:
    """Add up each process's own peak in a command. That overstates: a shared page counts once for each."""
    peaks: dict[int, int] = {}

    def sample(resident: dict[int, int]) -> None:
        peaks.update({pid: max(size, peaks.get(pid, 0)) for pid, size in resident.items()})

    launch_command(line, sample)
    return sum(peaks.values())


def gradient_statistics(rounds: int, model: str = "vgg16") -> Iterator[Figure]:
    """Set a step's time beside the part of that same step which lies outside the statistics."""
    title = "VGG-16" if model == "vgg16" else model
    for nodes, ranks in ((1, "one rank"), (2, "two ranks")):
        found = [_slowdown_by_statistics(f"model={model} nodes={nodes}") for _ in range(rounds)]
        yield Figure(f"{title} on {ranks}: step time with the statistics over without", found, at_most=1.05)


def _slowdown_by_statistics(line: str) -> float:
    """Take both sides from the same steps: between launches a machine's drift would drown a few percent."""
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments)
            spent.append(time.thread_time() - started)
            return result

        return call

    def take_seconds(_: Statistics) -> float:
        seconds = sum(spent)
        spent.clear()
        return seconds

    # The column of the noise scale carries each step's seconds out of the worker.
    patches: dict[str, Any] = {"noise_scale": property(take_seconds)}
    patches |= {"see_gradient": timed(Statistics.see_gradient), "measure": timed(Statistics.measure)}
    with (
        mock.patch.multiple(Statistics, **patches),
        launched(spec_of(f"{_WITH_STATISTICS} {line}")) as run,
    ):
        steps = run.steps.query("timed == 1")
    return float(steps["seconds"].sum() / (steps["seconds"] - steps["noise_scale"]).sum())


def watched_loop(rounds: int) -> Iterator[Figure]:
    """Time a plain DDP loop with and without `bench.watch`, in eight pairs of stretches for each round."""
    between, checked = zip(*bare.fork_ranks(2, partial(_watched_rank, 8 * rounds)), strict=True)
    what = "watch: time of a step that is not checked, over an unwatched one"
    yield Figure(what, between, at_most=1.05)
    yield Figure("watch: time of a checked step, over an unwatched one", checked, ".1f")


def _watched_rank(pairs: int, rank: int, store: str) -> list[tuple[float, float]]:
    """Return for each pair the time of a step between checks and of a checked one, over a plain step's."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # each watched stretch prints a summary
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    calm_event_threads()
    model = torch.nn.parallel.DistributedDataParallel(MODELS["convnet"].build((1, 28, 28), 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def stretch(is_watched: bool) -> list[float]:
        seconds = []
        with bench.watch(model, optimizer) if is_watched else nullcontext():
            for _ in range(_WATCHED_STEPS):
                inputs, labels = torch.randn(32, 1, 28, 28), torch.randint(10, [32])
                started = time.perf_counter()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                seconds.append(time.perf_counter() - started)
        return seconds

    found = []
    seconds = interleaved({is_watched: partial(stretch, is_watched) for is_watched in (False, True)}, pairs)
    for plain, watched in zip(seconds[False], seconds[True], strict=True):
        usual = median(plain[_LAST_CHECKED + 1 :])
        found.append((median(watched[_LAST_CHECKED + 1 :]) / usual, watched[_LAST_CHECKED] / usual))
    return found
