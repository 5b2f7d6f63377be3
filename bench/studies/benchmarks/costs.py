"""These parts measure the time and the memory that Lockstep itself takes: in a step, and as a command."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import pandas as pd
import torch
import torch.distributed as dist

import bench
from bench import records
from bench.harness.statistics import Statistics
from bench.harness.workloads.models import MODELS
from bench.launch.deployment import Launcher
from bench.records.benchmark import Figure
from bench.report.collect import collect_runs
from bench.report.runs import Run
from bench.studies import checkout
from bench.studies.benchmarks import bare, launching
from bench.studies.benchmarks.launching import interleaved, launch, launch_command, ratios, time_python
from bench.system.collectives import calm_event_threads
from bench.system.console import discard_output
from bench.system.scratch import scratch_folder

_WITH_STATISTICS = (
    "dataset=synthetic batch_size=64 lr=0.002 statistics=always check=none steps=9 "
    "optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=1e-4"
)
# `watch` checks the powers of two, so step 16 is checked and those from there to the end are not.
_WATCHED_STEPS, _LAST_CHECKED = 32, 16


def step_over_bare(rounds: int, backend: str, model: str, steps: int) -> Iterator[Figure]:
    """Set the step of a run with its default checks beside that of the bare script."""

    def step(side: str) -> float | None:
        if side == "bare":
            return bare.BareScript(model, steps, is_sharded=backend == "fsdp").launch()["step_seconds"]
        return launch(f"backend={backend} model={model} steps={steps}").step_seconds

    theirs, ours = interleaved(step, ("bare", "ours"), rounds).values()
    yield Figure(f"{backend}, {model}: step time over the bare script's", ratios(ours, theirs), at_most=1.05)


def memory_over_bare(rounds: int, model: str, steps: int) -> Iterator[Figure]:
    """Set a worker's peak memory beside the bare script's. Each side gets a new interpreter."""
    command = [sys.executable, "-m", bare.__name__, model, str(steps)]
    theirs = [json.loads(subprocess.check_output(command))["peak_memory_bytes"] for _ in range(rounds)]
    ours = [launch_command(f"model={model} steps={steps}").record.peak_memory_bytes for _ in range(rounds)]
    what = f"ddp, {model}: a worker's peak memory over the bare script's"
    yield Figure(what, ratios(ours, theirs), at_most=1.15)


def checks_in_a_command(rounds: int, steps: int) -> Iterator[Figure]:
    """Set a whole command, and its training loop, with checks beside the same without."""
    lines = (f"steps={steps} check=auto", f"steps={steps} check=none")
    sides = interleaved(launch_command, lines, rounds).values()
    commands = ratios(*([run.seconds for run in side] for side in sides))
    yield Figure(f"a command of {steps:,} steps: time with checks over without", commands, at_most=1.15)
    loops = ratios(*([run.record.training_seconds for run in side] for side in sides))
    yield Figure("its training loop alone: time with checks over without", loops)


def checks_in_a_step(rounds: int, steps: int) -> Iterator[Figure]:
    """Measure how far the checks leak into the reported step, whose clock stops for most of them."""
    checked, plain = launching.step_seconds(f"steps={steps}", ("check=auto", "check=none"), rounds).values()
    yield Figure("the reported step time with checks over without", ratios(checked, plain), at_most=1.03)


def more_steps(rounds: int, backend: str, steps: int) -> Iterator[Figure]:
    """Measure how memory and disk grow in a run that is ten times as long."""
    lines = [f"backend={backend} steps={count}" for count in (steps, 10 * steps)]
    short, long = interleaved(launch_command, lines, rounds).values()
    after = f"after {10 * steps:,} steps over that after {steps:,}"
    peaks = ([run.record.peak_memory_bytes for run in side] for side in (long, short))
    yield Figure(f"{backend}: peak memory {after}", ratios(*peaks))
    sizes = ratios((run.disk for run in long), (run.disk for run in short))
    yield Figure(f"{backend}: size of the record and logs {after}", sizes)


def more_ranks(rounds: int) -> Iterator[Figure]:
    line = "model=resnet18 batch_size=8 steps=4"
    peaks = interleaved(lambda nodes: launch(f"{line} nodes={nodes}").peak_memory_bytes, (2, 8), rounds)
    yield Figure("ResNet-18: a worker's peak memory on 8 ranks over that on 2", ratios(peaks[8], peaks[2]))


def every_step_replayed(rounds: int) -> Iterator[Figure]:
    line = "model=resnet50 nodes=4 steps=4 optimizer=adamw check=every_step dataset.test_samples=0"
    what = "ResNet-50 with AdamW on 4 ranks, every step replayed: GB in all processes"
    yield Figure(what, [sum_of_peaks(line) / 1e9 for _ in range(rounds)], ".1f", at_most=12)


def sum_of_peaks(line: str) -> int:
    """Add up each process's own peak in a command. That overstates: a shared page counts once for each."""
    samples: list[dict[int, int]] = []
    launch_command(line, samples.append)
    return int(pd.DataFrame(samples).max().sum())


def gradient_statistics(rounds: int, model: str = "vgg16") -> Iterator[Figure]:
    """Set a step's time beside the part of that same step which lies outside the statistics."""
    title = "VGG-16" if model == "vgg16" else model
    for nodes, ranks in ((1, "one rank"), (2, "two ranks")):
        found = [_slowdown_by_statistics(f"model={model} nodes={nodes}") for _ in range(rounds)]
        yield Figure(f"{title} on {ranks}: step time with the statistics over without", found, at_most=1.05)


def _slowdown_by_statistics(line: str) -> float:
    """Take both sides from the same steps: between launches a machine's drift would drown a few percent."""
    spent: dict[str, float] = {}

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments)
            spent[method.__name__] = spent.get(method.__name__, 0) + time.thread_time() - started
            return result

        return call

    # The noise scale's column carries each step's seconds out of the worker. If a method was not called, the
    # run fails, and so does not pass for one whose statistics are free.
    seconds = property(lambda _: spent.pop("see_gradient") + spent.pop("measure"))
    see_gradient, measure = timed(Statistics.see_gradient), timed(Statistics.measure)
    with (
        mock.patch.multiple(Statistics, see_gradient=see_gradient, measure=measure, noise_scale=seconds),
        launching.launched(launching.spec_of(f"{_WITH_STATISTICS} {line}")) as run,
    ):
        steps = run.steps.query("timed == 1")
    return float(steps["seconds"].sum() / (steps["seconds"] - steps["noise_scale"]).sum())


def watched_loop(rounds: int) -> Iterator[Figure]:
    """Time a plain DDP loop with and without `bench.watch`, in eight pairs of stretches for each round."""
    seconds = bare.fork_ranks(2, partial(_watched_rank, 8 * rounds))
    plain, watched = ([median(steps[_LAST_CHECKED + 1 :]) for steps in side] for side in seconds.values())
    checked = [steps[_LAST_CHECKED] for steps in seconds[True]]
    what = "watch: time of a step that is not checked, over an unwatched one"
    yield Figure(what, ratios(watched, plain), at_most=1.05)
    yield Figure("watch: time of a checked step, over an unwatched one", ratios(checked, plain), ".1f")


def _watched_rank(pairs: int, rank: int, store: str) -> dict[bool, list[list[float]]]:
    """Return the seconds of each step of each stretch, by whether it was watched."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    discard_output(2)  # each watched stretch prints a summary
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

    return interleaved(stretch, (False, True), pairs)


def startup(rounds: int) -> Iterator[Figure]:
    """Time a default run under BytePS, which is built before the clock starts."""
    line = "backend=byteps nodes=2"
    Launcher().build(launching.spec_of(line))
    seconds = [launch_command(line).seconds for _ in range(rounds)]
    yield Figure(f"seconds of a run with {line}", seconds, ".1f", at_most=25)


def predict(rounds: int) -> Iterator[Figure]:
    command = ["-m", "bench", "predict", "model=resnet50", "speed=350", "gpus=8", "link=10gbit"]
    seconds = [time_python(command) for _ in range(rounds)]
    yield Figure("seconds of predict for ResNet-50", seconds, ".1f", at_most=2)


def network(rounds: int, most_hosts: int) -> Iterator[Figure]:
    """Time `network` on emulated clusters that double from 4 hosts."""

    def seconds(hosts: int) -> float:
        with scratch_folder() as folder:
            keys = ["launcher=emulated", "link=200mbit", f"nodes={hosts}", f"out={folder}"]
            return time_python(["-m", "bench", "network", *keys])

    sizes = [hosts for hosts in (4, 8, 16) if hosts <= most_hosts]
    for hosts, found in interleaved(seconds, sizes, rounds).items():
        yield Figure(f"seconds of network on {hosts} hosts", found, ".0f", at_most=60)


def report(rounds: int, runs: int) -> Iterator[Figure]:
    """Time `report` on so many copies of the published runs, and on a quarter as many."""
    with collect_runs([checkout() / "results"]) as published, scratch_folder(for_sockets=False) as scratch:
        folders = [_copies(published.runs, count, scratch / str(count)) for count in (runs // 4, runs)]
        commands = [("-m", "bench", "report", str(folder), "--out", f"{scratch}/out") for folder in folders]
        few, many = interleaved(time_python, commands, rounds).values()
    yield Figure(f"seconds of report for {runs:,} records", many, ".1f", at_most=30)
    yield Figure(f"the same, over those for {runs // 4:,}", ratios(many, few), ".1f", at_most=4)


def _copies(runs: Sequence[Run], count: int, root: Path) -> Path:
    """Fill `root` with copies of runs. Each has a seed of its own, and so rows of its own in the report."""
    for number in range(count):
        turn, index = divmod(number, len(runs))
        record = runs[index].record
        folder = root / str(turn) / str(index)
        folder.mkdir(parents=True)
        config = record.config | {"seed": record.config["seed"] + 10_000 * turn}
        # An early record lacks this field, and `report` would read its steps too.
        copy = dataclasses.replace(record, config=config, disturbance=0.0)
        (folder / records.RECORD).write_bytes(records.as_json(dataclasses.asdict(copy)))
        (folder / records.STEPS).hardlink_to(runs[index].folder / records.STEPS)
    return root
