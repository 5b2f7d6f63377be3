"""What the harness and the verifier cost."""

import contextlib
import itertools
import threading
from functools import partial

import psutil

from benchmarks import bare
from benchmarks.figures import Figure, ratios
from benchmarks.harness import interleaved, launch, launch_command, module_json

STEPS = {"convnet": 100, "transformer": 20, "resnet18": 14}
# Many short launches, because a shared machine's speed drifts within seconds.
ROUNDS = {"convnet": 5, "transformer": 4, "resnet18": 2}


def overhead(rounds):
    """A run with its default checks over a bare script, on two ranks on loopback"""
    for backend, (model, steps) in itertools.product(("ddp", "fsdp"), STEPS.items()):
        theirs = partial(bare.launch, model, steps, bare.Workload(is_sharded=backend == "fsdp"))
        ours = partial(launch, f"backend={backend} model={model} steps={steps}")
        found = interleaved({"bare": theirs, "ours": ours}, rounds * ROUNDS[model])
        seconds = [run.step_seconds for run in found["ours"]], [run["step_seconds"] for run in found["bare"]]
        what = f"{backend}, {model}: step time over the bare script's"
        yield Figure(what, ratios(*seconds), at_most=1.05)
    for model in ("convnet", "resnet18"):
        theirs = module_json("benchmarks.bare", model, str(STEPS[model]))["peak_memory_bytes"]
        ours, _, _ = launch_command(f"model={model} steps={STEPS[model]}")
        what = f"ddp, {model}: a worker's peak memory over the bare script's"
        yield Figure(what, [ours.peak_memory_bytes / theirs], at_most=1.15)


def startup(rounds):
    """python -m bench backend=byteps nodes=2, with BytePS built"""
    seconds = [launch_command("backend=byteps nodes=2")[1] for _ in range(rounds)]
    yield Figure("seconds of a run with backend=byteps nodes=2", seconds, ".1f", at_most=25)


def checking(rounds):
    """check=auto over check=none: convnet on two DDP ranks"""
    checks = ("auto", "none")
    runs = interleaved(
        {check: partial(launch_command, f"steps=1000 check={check}") for check in checks}, rounds
    )
    commands = ([run[1] for run in runs[check]] for check in checks)
    yield Figure("a command of 1,000 steps: time with checks over without", ratios(*commands), at_most=1.15)
    loops = ([run[0].training_seconds for run in runs[check]] for check in checks)
    yield Figure("its training loop alone: time with checks over without", ratios(*loops))
    runs = interleaved(
        {check: partial(launch, f"steps=100 check={check}") for check in checks}, rounds * ROUNDS["convnet"]
    )
    steps = ([run.step_seconds for run in runs[check]] for check in checks)
    yield Figure("the reported step time with checks over without", ratios(*steps), at_most=1.03)


def exact_reduction(rounds):
    """reduction=exact over reduction=native, on two DDP ranks"""
    for model, line in (("convnet", "global_batch=96 steps=100"), ("resnet18", "global_batch=56 steps=8")):
        line += f" model={model} batch_size=8 lr=0.01"
        variants = {kind: partial(launch, f"{line} reduction={kind}") for kind in ("exact", "native")}
        steps = ([run.step_seconds for run in runs] for runs in interleaved(variants, rounds).values())
        yield Figure(f"{model}: step time, exact over native", ratios(*steps))


def growth(rounds):
    """Memory and disk, with check=auto"""
    for backend in ("ddp", "byteps"):
        (short, _, short_disk), (long, _, long_disk) = (
            launch_command(f"backend={backend} steps={n}") for n in (400, 4000)
        )
        yield Figure(
            f"{backend}: peak memory after 4,000 steps over that after 400",
            [long.peak_memory_bytes / short.peak_memory_bytes],
        )
        what = f"{backend}: size of the record and logs after 4,000 steps over that after 400"
        yield Figure(what, [long_disk / short_disk])
    few, many = (launch(f"model=resnet18 batch_size=8 steps=4 nodes={n}").peak_memory_bytes for n in (2, 8))
    yield Figure("ResNet-18: a worker's peak memory on 8 ranks over that on 2", [many / few])
    total = _peak_of_all_processes("model=resnet50 nodes=4 steps=4 optimizer=adamw check=every_step")
    what = "ResNet-50 with AdamW on 4 ranks, every step replayed: GB in all processes"
    yield Figure(what, [total / 1e9], ".1f", at_most=12)


def _peak_of_all_processes(line):
    """Each process's own peak, added up, which overstates: shared pages count once for each."""
    peaks, done = {}, threading.Event()

    def watch():
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        launch_command(f"{line} dataset.test_samples=0")
    finally:
        done.set()
        watcher.join()
    return sum(peaks.values())
