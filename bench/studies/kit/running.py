"""Run the kit's cases against the clock, go on after a failure, and pack what they leave."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pandas as pd

from bench.errors import BadInput, Exit
from bench.studies.archives import named_after_its_hardware
from bench.studies.kit.archive import NOT_STARTED, write_archive
from bench.studies.kit.cases import KitCase, cases
from bench.system.console import discard_output
from bench.system.gpus import visible_gpus

# Of the nine minutes, the rest is for ending the last case and packing.
_SECONDS = 510
_SECONDS_TO_STOP = 8
_LEAST_SECONDS_TO_START = 15
_CORES_FOR_A_CASE = 4
_MOST_LANES = 4


def run_kit(cpu: bool, out: Path, only: list[str], started: float) -> Exit:
    """Run the kit's cases, and leave an archive of them."""
    deadline = time.monotonic() + _SECONDS - (time.time() - started)
    if cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not visible_gpus():
        raise BadInput("torch finds no GPU. See python -m bench doctor, or try the kit itself with --cpu.")
    lanes = max(1, min(len(os.sched_getaffinity(0)) // _CORES_FOR_A_CASE, _MOST_LANES))
    every = [case for case in cases(not cpu, lanes) if case.name in only or not only]
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise BadInput(f"Cannot write to {out}: {error.strerror}. Give another --out.") from error

    machine = f"{named_after_its_hardware()}-kit"
    archive = out / f"kit-{datetime.now():%Y%m%d-%H%M%S}.tar.gz"
    with tempfile.TemporaryDirectory(prefix="lockstep-kit-") as scratch:
        outcomes = run_cases(every, Path(scratch), deadline, lanes)
        write_archive(archive, every, outcomes, Path(scratch), machine)
        failed = outcomes["case"][~outcomes["outcome"].str.startswith(("passed", "skipped"))]
        for log in (Path(scratch, f"{name}.log") for name in failed):
            if log.exists():
                print(f"\nThe end of {log.name}:", *_lines(log)[-15:], sep="\n  ")
    print(f"\n{outcomes.to_string(index=False)}\n")
    print(f"Publish it with: make tables KIT={shlex.quote(str(archive))}")
    return Exit.FAILED if len(failed) else Exit.DONE


def run_cases(every: list[KitCase], work: Path, deadline: float, lanes: int) -> pd.DataFrame:
    """Run the untimed cases side by side, and then the timed ones alone. Return a row for each."""
    stop = threading.Event()

    def hang_up(*_: object) -> None:
        # Printing to a terminal that is gone would raise, before the archive is written.
        discard_output(sys.stdout.fileno())
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, hang_up)
    rows: list[tuple[str, str, int]] = []
    for is_timed in (False, True):
        with ThreadPoolExecutor(1 if is_timed else lanes) as pool:
            chosen = [case for case in every if case.is_timed == is_timed]
            rows += pool.map(lambda case: (case.name, *_run_case(case, work, deadline, stop)), chosen)
    return pd.DataFrame(rows, columns=["case", "outcome", "seconds"])


def _run_case(case: KitCase, work: Path, deadline: float, stop: threading.Event) -> tuple[str, int]:
    """Return how the case ended, and after how many seconds."""

    def why() -> str:
        return "interrupted" if stop.is_set() else "out of time"

    started = time.monotonic()
    if deadline - started < _LEAST_SECONDS_TO_START or stop.is_set():
        return f"{NOT_STARTED}: {why()}", 0
    print(f"{case.name}: started", flush=True)
    arguments = [word.replace("{out}", str(work / case.name)) for word in shlex.split(case.command)]
    log = work / f"{case.name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    limit = min(deadline, started + case.most_seconds)
    while process.poll() is None and time.monotonic() < limit and not stop.is_set():
        stop.wait(0.2)
    if process.poll() is None:
        outcome = f"stopped: {why()}"
        for number in (signal.SIGTERM, signal.SIGKILL):  # the first lets it close its records
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
    else:
        outcome = _outcome(process.returncode, "".join(_lines(log)[-1:]))
    seconds = round(time.monotonic() - started)
    print(f"{case.name}: {outcome}, after {seconds} s", flush=True)
    return outcome, seconds


def _outcome(status: int, last_line: str) -> str:
    """Put an exit status into words, with pytest's counts. Tests that all skipped have not passed."""
    outcome = f"failed with status {status}" if status else "passed"
    if not last_line.startswith("=="):
        return outcome
    counts = last_line.strip("= ").partition(" in ")[0]
    return f"{outcome if status or 'passed' in counts else 'skipped'}: {counts}"


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines()
