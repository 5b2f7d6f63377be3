"""Launch variants side by side, on the CPU, where their rivals run too."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.config.compose import compose
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.records import read_record, read_steps


def launch(line):
    """A run's record, forked from this process."""
    return _launch(line)[0]


def launch_steps(line):
    return _launch(line)[1]


def spec_of(line):
    return prepare(compose(["dataset.test_samples=0", "device=cpu", *line.split()]))


def _launch(line):
    spec = spec_of(line)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        record = execute(spec, Path(scratch))
        steps = read_steps(Path(scratch))
    if record.exit_status:
        raise SystemExit(f"{line}: {record.status}, {record.verdict}. {record.error or record.finding}")
    return record, steps


def launch_command(line):
    """A run as a user starts it: its record, its seconds, and the bytes of its record and logs."""
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        module_output("bench", *line.split(), "device=cpu", f"out={scratch}")
        seconds = time.perf_counter() - started
        kept = [path for path in Path(scratch).rglob("*.*") if path.suffix not in (".csv", ".png")]
        return read_record(Path(scratch)), seconds, sum(path.stat().st_size for path in kept)


def module_output(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *arguments], check=True, capture_output=True, text=True
    ).stdout


def module_json(*arguments):
    return json.loads(module_output(*arguments))


def interleaved(variants, rounds, after_round=lambda results: None):
    """Each variant's results. Every round launches all of them, in an order that rotates."""
    names, results = list(variants), {name: [] for name in variants}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(variants[name]())
        after_round(results)
    return results
