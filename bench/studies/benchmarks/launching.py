"""Launch runs and commands for a benchmark, in turns. Their folders are temporary, and failures raise."""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from bench.config.hydra_config import compose
from bench.errors import RunFailure
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.launch.spec import RunSpec
from bench.records import Record, read_record
from bench.report.runs import Run
from bench.system.scratch import scratch_folder

K = TypeVar("K")
T = TypeVar("T")


class FinishedCommand(NamedTuple):
    seconds: float
    output: str


class CommandRun(NamedTuple):
    """A run that was started as a user starts it."""

    record: Record
    seconds: float  # of the whole command
    disk: int  # the bytes of its record and logs


def spec_of(line: str) -> RunSpec:
    return prepare(compose(["dataset.test_samples=0", "device=cpu", *line.split()]))


@contextmanager
def launched(spec: RunSpec) -> Iterator[Run]:
    """Fork a run from this process, and yield it once it has ended, while its folder still exists."""
    with scratch_folder() as folder:
        with redirect_stderr(io.StringIO()):
            record = execute(spec, folder)
        if record.exit_status:
            why = record.error or (record.finding and record.finding.message) or ""
            raise RunFailure(f"{spec.headline}: {record.status}, {record.verdict}. {why}".strip())
        yield Run(folder, record)


def launch(line: str) -> Record:
    """Return the record of a run with these overrides."""
    with launched(spec_of(line)) as run:
        return run.record


def step_seconds(line: str, variants: Iterable[str], rounds: int) -> dict[str, list[float]]:
    """Launch `line` with each variant's further overrides in turns, and return each launch's step time."""
    found = interleaved({variant: partial(launch, f"{line} {variant}") for variant in variants}, rounds)
    return {variant: measured(run.step_seconds for run in runs) for variant, runs in found.items()}


def measured(values: Iterable[float | None]) -> list[float]:
    """Return these fields of records, which a run that is too short to be timed leaves empty."""
    values = list(values)
    if None in values:
        raise RunFailure("A run was too short to be measured. Give it more steps.")
    return [value for value in values if value is not None]


def launch_command(line: str, sample: Callable[[dict[int, int]], None] | None = None) -> CommandRun:
    """Run `python -m bench` with these overrides in a new interpreter. `run_python` explains `sample`."""
    with scratch_folder() as folder:
        seconds = run_python(["-m", "bench", *line.split(), "device=cpu", f"out={folder}"], sample).seconds
        kept = [path for path in folder.rglob("*.*") if path.suffix not in (".csv", ".png")]
        return CommandRun(read_record(folder), seconds, sum(path.stat().st_size for path in kept))


def run_python(
    arguments: Sequence[str],
    sample: Callable[[dict[int, int]], None] | None = None,
    interval: float = 0.05,
    cwd: Path | None = None,
    **variables: str,
) -> FinishedCommand:
    """Run a command to its end. At each `interval`, `sample` gets the resident bytes of its processes."""
    # Files, since a pipe would stay open for as long as any helper that outlives the command.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, stdout=output, stderr=errors
        )
        try:
            while sample and process.poll() is None:
                sample(_resident_bytes(psutil.Process(process.pid)))
                time.sleep(interval)
            process.wait()
            seconds = time.perf_counter() - started
        finally:
            process.terminate()
            process.wait()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RunFailure(f"python {' '.join(arguments)} failed:\n{output.read()}{errors.read()}")
        return FinishedCommand(seconds, output.read())


def _resident_bytes(parent: psutil.Process) -> dict[int, int]:
    found = {}
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):  # it has ended meanwhile
            found[process.pid] = process.memory_info().rss
    return found


def interleaved(
    variants: Mapping[K, Callable[[], T]],
    rounds: int,
    after_round: Callable[[dict[K, list[T]]], None] | None = None,
) -> dict[K, list[T]]:
    """Return each variant's results. Every round calls all of them, in an order that rotates."""
    names = list(variants)
    results: dict[K, list[T]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(variants[name]())
        if after_round:
            after_round(results)
    return results


def ratios(above: Iterable[float | None], below: Iterable[float | None]) -> list[float]:
    """Divide interleaved launches round by round, so that a drift in the machine's speed cancels."""
    return [a / b for a, b in zip(measured(above), measured(below), strict=True)]
