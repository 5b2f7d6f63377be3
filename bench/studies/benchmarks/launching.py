"""Launch runs and commands for a benchmark, in turns. Their folders are temporary, and failures raise."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any, NamedTuple, TypeVar

import psutil

from bench.config.hydra_config import compose
from bench.errors import RunFailure
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.launch.spec import RunSpec, Spec
from bench.records import Record, read_record
from bench.report.runs import Run
from bench.system.scratch import scratch_folder

K = TypeVar("K")
T = TypeVar("T")
# It is called again and again while a command runs, with the resident bytes of each process by its id.
Sample = Callable[[dict[int, int]], None]


class CommandRun(NamedTuple):
    """A run that was started as a user starts it."""

    record: Record
    seconds: float  # of the whole command
    disk: int  # the bytes of its record and logs


def interleaved(measure: Callable[[K], T], variants: Sequence[K], rounds: int) -> dict[K, list[T]]:
    """Measure every variant once in each round, and return each one's results."""
    results: dict[K, list[T]] = {variant: [] for variant in variants}
    for number in range(rounds):
        for variant in order_in_round(variants, number):
            results[variant].append(measure(variant))
    return results


def order_in_round(variants: Sequence[K], number: int) -> list[K]:
    """Start each round one variant later, so that none is always the first."""
    first = number % len(variants)
    return [*variants[first:], *variants[:first]]


def ratios(above: Iterable[float | None], below: Iterable[float | None]) -> list[float]:
    """Divide interleaved launches round by round, so that a drift in the machine's speed cancels."""
    return [measured(a) / measured(b) for a, b in zip(above, below, strict=True)]


def measured(field: float | None) -> float:
    if field is None:
        raise RunFailure("A run was too short to be measured. Give it more steps.")
    return field


def spec_of(line: str) -> RunSpec:
    return prepare(compose(["dataset.test_samples=0", "device=cpu", *line.split()]))


@contextmanager
def launched(spec: Spec) -> Iterator[Run]:
    """Fork a run from this process, and yield it once it has ended, while its folder still exists."""
    with scratch_folder() as folder:
        with redirect_stderr(io.StringIO()):
            record = execute(spec, folder)
        if record.exit_status:
            why = record.error or (record.finding and record.finding.message) or ""
            raise RunFailure(f"{spec.headline}: {record.status}, {record.verdict}. {why}".strip())
        yield Run(folder, record)


def launch(line: str) -> Record:
    with launched(spec_of(line)) as run:
        return run.record


def step_seconds(line: str, variants: Sequence[str], rounds: int) -> dict[str, list[float]]:
    """Launch `line` with each variant's further overrides in turns, and return each launch's step time."""
    return interleaved(lambda variant: measured(launch(f"{line} {variant}").step_seconds), variants, rounds)


def launch_command(line: str, sample: Sample | None = None) -> CommandRun:
    """Run `python -m bench` with these overrides in a new interpreter."""
    with scratch_folder() as folder:
        seconds = time_python(["-m", "bench", *line.split(), "device=cpu", f"out={folder}"], sample)
        kept = [path for path in folder.rglob("*.*") if path.suffix not in (".csv", ".png")]
        return CommandRun(read_record(folder), seconds, sum(path.stat().st_size for path in kept))


def time_python(
    arguments: Sequence[str], sample: Sample | None = None, interval: float = 0.05, **options: Any
) -> float:
    """Run a command to its end, and return its seconds. The `options` are those of `subprocess.Popen`."""
    # The output goes to a file, since a pipe would stay open as long as any helper outlives the command.
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output, **options)
        try:
            while sample and process.poll() is None:
                sample(_resident_bytes(psutil.Process(process.pid)))
                time.sleep(interval)
            if process.wait():
                output.seek(0)
                raise RunFailure(f"python {' '.join(arguments)} failed:\n{output.read()}")
            return time.perf_counter() - started
        finally:
            process.terminate()
            process.wait()


def _resident_bytes(parent: psutil.Process) -> dict[int, int]:
    found = {}
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):  # it has ended meanwhile
            found[process.pid] = process.memory_info().rss
    return found
