"""These parts time whole commands, from their start to their exit, as a user starts them."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import bench
from bench import records
from bench.config.check import SCRIPTS, CheckConfig
from bench.launch.deployment import Launcher
from bench.records.benchmark import Figure
from bench.report.collect import collect_runs
from bench.report.runs import Run
from bench.studies import checkout
from bench.studies.benchmarks import stopped
from bench.studies.benchmarks.launching import interleaved, launch_command, ratios, run_python, spec_of
from bench.system.scratch import scratch_folder

_TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
_SECONDS_TO_START = 10


@dataclasses.dataclass
class ScriptCost:
    """A command's seconds, and the most bytes that all its processes, and its files, held at once."""

    seconds: float = 0
    memory: int = 0
    disk: int = 0


def _seconds(*arguments: str) -> float:
    return run_python(["-m", "bench", *arguments]).seconds


def startup(rounds: int) -> Iterator[Figure]:
    """Time a default run under BytePS, which is built before the clock starts."""
    line = "backend=byteps nodes=2"
    Launcher().build(spec_of(line))
    seconds = [launch_command(line).seconds for _ in range(rounds)]
    yield Figure(f"seconds of a run with {line}", seconds, ".1f", at_most=25)


def predict(rounds: int) -> Iterator[Figure]:
    seconds = [
        _seconds("predict", "model=resnet50", "speed=350", "gpus=8", "link=10gbit") for _ in range(rounds)
    ]
    yield Figure("seconds of predict for ResNet-50", seconds, ".1f", at_most=2)


def network(rounds: int, most_hosts: int) -> Iterator[Figure]:
    """Time `network` on emulated clusters that double from 4 hosts."""

    def seconds(hosts: int) -> float:
        with scratch_folder() as folder:
            return _seconds("network", "launcher=emulated", "link=200mbit", f"nodes={hosts}", f"out={folder}")

    variants = {hosts: partial(seconds, hosts) for hosts in (4, 8, 16) if hosts <= most_hosts}
    for hosts, found in interleaved(variants, rounds).items():
        yield Figure(f"seconds of network on {hosts} hosts", found, ".0f", at_most=60)


def report(rounds: int, runs: int) -> Iterator[Figure]:
    """Time `report` on so many copies of the published runs, and on a quarter as many."""
    with collect_runs([checkout() / "results"]) as published, scratch_folder(for_sockets=False) as scratch:
        variants = {}
        for count in (runs // 4, runs):
            _write_copies(published.runs, count, scratch / str(count))
            variants[count] = partial(_seconds, "report", f"{scratch}/{count}", "--out", f"{scratch}/out")
        few, many = interleaved(variants, rounds).values()
    yield Figure(f"seconds of report for {runs:,} records", many, ".1f", at_most=30)
    yield Figure(f"the same, over those for {runs // 4:,}", ratios(many, few), ".1f", at_most=4)


def _write_copies(runs: Sequence[Run], count: int, root: Path) -> None:
    """Give each copy of a run a seed of its own, and so rows of its own in the report."""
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


def check(rounds: int, script: str) -> Iterator[Figure]:
    """Set `check` on two ranks beside the same updates of the script under torchrun."""
    # The script runs by itself first, which fetches whatever a check may not download.
    commands = (
        f"{_TORCHRUN} -m {stopped.__name__} {CheckConfig.steps} {script}",
        f"-m bench check -- {script}",
    )
    costs = interleaved({command: partial(_cost, command) for command in commands}, rounds)
    alone, checked = ([cost.seconds for cost in side] for side in costs.values())
    yield Figure(f"{script}: seconds by itself", alone, ".1f")
    yield Figure(f"{script}: seconds of the check", checked, ".1f")
    what = f"{script}: the check's time, less {_SECONDS_TO_START} s to start, over the script's"
    yield Figure(what, ratios((seconds - _SECONDS_TO_START for seconds in checked), alone), at_most=4)


def longer_check(rounds: int, script: str, steps: int, network: str = "false") -> Iterator[Figure]:
    """Measure how the memory and the disk of a check grow with ten times as many updates."""
    commands = (
        f"-m bench check network={network} steps={count} -- {script}" for count in (steps, 10 * steps)
    )
    costs = interleaved({command: partial(_cost, command, is_sampled=True) for command in commands}, rounds)
    for what in ("memory", "disk"):
        short, long = ([getattr(cost, what) for cost in side] for side in costs.values())
        yield Figure(f"peak {what} for {steps} updates, in GB", [size / 1e9 for size in short])
        yield Figure(f"peak {what} for ten times as many, over that", ratios(long, short), at_most=1.1)


def _cost(command: str, is_sampled: bool = False) -> ScriptCost:
    """Run a command in a copy of the example scripts. Sampling its memory and disk slows it down."""
    cost = ScriptCost()
    with scratch_folder(for_sockets=False) as scratch:

        def sample(resident: dict[int, int]) -> None:
            cost.memory = max(cost.memory, sum(resident.values()))
            with suppress(OSError):  # a file was deleted meanwhile
                cost.disk = max(cost.disk, sum(path.stat().st_size for path in scratch.rglob("*")))

        cost.seconds = run_python(
            command.split(),
            sample if is_sampled else None,
            interval=0.1,
            cwd=shutil.copytree(SCRIPTS, scratch / "scripts"),
            TMPDIR=str(scratch),
            PYTHONPATH=str(Path(bench.__file__).parents[1]),
            GLOO_SOCKET_IFNAME="lo",
        ).seconds
    return cost
