"""What `watch`, `predict`, `report` and `compare` cost, and how often `compare` cries wolf."""

import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import bench
from bench import records
from bench.harness.workloads.models import MODELS
from bench.report.collect import collect_runs
from bench.report.compare import is_regression
from bench.report.pair import Pair
from bench.report.runs import Repeats, Run
from bench.system.process_groups import calm_event_threads
from benchmarks import ROOT
from benchmarks.figures import Figure, ratios
from benchmarks.harness import interleaved, launch, module_output


def watching(rounds):
    """bench.watch around a plain DDP loop: convnet on two ranks"""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            context.Process(target=_watched, args=(rank, scratch, 8 * rounds, results)) for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    between, checked = zip(*results.get(), strict=True)
    yield Figure("watch: time of a step that is not checked, over an unwatched one", between, at_most=1.05)
    yield Figure("watch: time of a checked step, over an unwatched one", checked, ".1f")


def _watched(rank, scratch, rounds, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=2)
    calm_event_threads()
    model = torch.nn.parallel.DistributedDataParallel(MODELS["convnet"].build((1, 28, 28), 10))
    optimizer, ratios = torch.optim.SGD(model.parameters(), 0.01), []

    def steps(is_watched):
        seconds = []
        with bench.watch(model, optimizer) if is_watched else nullcontext():
            for _ in range(32):
                inputs, labels, started = (
                    torch.randn(32, 1, 28, 28),
                    torch.randint(10, [32]),
                    time.perf_counter(),
                )
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                seconds.append(time.perf_counter() - started)
        return seconds

    for turn in range(rounds):
        seconds = {is_watched: steps(is_watched) for is_watched in (turn % 2, 1 - turn % 2)}
        plain = statistics.median(seconds[False][17:])
        ratios.append((statistics.median(seconds[True][17:]) / plain, seconds[True][16] / plain))
    if not rank:
        results.put(ratios)


def _seconds(*arguments):
    started = time.perf_counter()
    module_output("bench", *arguments)
    return time.perf_counter() - started


def predicting(rounds):
    """python -m bench predict, for ResNet-50"""
    line = ("predict", "model=resnet50", "speed=350", "gpus=8", "link=10gbit")
    yield Figure(
        "seconds of predict for ResNet-50", [_seconds(*line) for _ in range(rounds)], ".1f", at_most=2
    )


def reporting(rounds):
    """python -m bench report, on copies of the published runs, each with its own seed and so its own rows"""
    with tempfile.TemporaryDirectory() as scratch, collect_runs([ROOT / "results"]) as published:
        variants = {}
        for count in (2500, 10_000):
            _copy(published.runs, count, Path(scratch, str(count)))
            variants[count] = partial(_seconds, "report", f"{scratch}/{count}", "--out", f"{scratch}/out")
        seconds = interleaved(variants, min(rounds, 3))
    yield Figure("seconds of report for 10,000 records", seconds[10_000], ".1f", at_most=30)
    yield Figure("the same, over those for 2,500", ratios(seconds[10_000], seconds[2500]), ".1f", at_most=4)


def _copy(runs, count, root):
    for number in range(count):
        turn, index = divmod(number, len(runs))
        record = runs[index].record
        (folder := root / str(turn) / str(index)).mkdir(parents=True)
        config = record.config | {"seed": record.config["seed"] + 10_000 * turn}
        # As runs are recorded today. For an early record, `report` reads the steps too.
        copy = dataclasses.replace(record, config=config, disturbance=0.0)
        (folder / records.RECORD).write_bytes(records.as_json(dataclasses.asdict(copy)))
        (folder / records.STEPS).hardlink_to(runs[index].folder / records.STEPS)


def alarms(rounds):
    """compare on consecutive launches of one config: the share of comparisons with a false alarm"""
    runs = [Run(Path(), launch("steps=16")) for _ in range(40 * rounds)]
    for count in (count for count in (6, 10, 30) if 2 * count <= len(runs)):
        windows = [runs[start : start + 2 * count] for start in range(len(runs) - 2 * count + 1)]
        ways = {
            "in turns": [(window[::2], window[1::2]) for window in windows],
            "A, then B": [(window[:count], window[count:]) for window in windows],
        }
        for name, sides in ways.items():
            speeds = [Pair(Repeats(a), Repeats(b)).speed() for a, b in sides]
            alarming = {
                "one side is wrongly called faster": [not speed.low <= 1 <= speed.high for speed in speeds],
                "a gate at 5% wrongly fails": [is_regression(speed, 0.05) for speed in speeds],
            }
            for what, raised in alarming.items():
                yield Figure.counting(f"{count} launches a side, {name}: {what}", raised, at_most=0.05)
            caught = [
                is_regression(dataclasses.replace(speed, high=0.8 * speed.high), 0.05) for speed in speeds
            ]
            yield Figure.counting(f"{count} launches a side, {name}: it catches a 20% slowdown", caught)
