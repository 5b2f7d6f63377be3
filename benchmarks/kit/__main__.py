"""Runs the kit's cases against the clock, goes on after a failure, and packs what they leave."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pandas as pd

from bench import records
from bench.errors import format_error
from bench.system.gpus import visible_gpus
from benchmarks.kit.cases import cases
from benchmarks.kit.costs import COSTS
from benchmarks.kit.page import CASES, NOT_STARTED, PASSED
from benchmarks.results import COMMAND, named_after_its_hardware, pack

# Of the nine minutes, the rest is for ending the last case and packing.
SECONDS = 510
_SECONDS_TO_STOP, _LEAST_SECONDS_TO_START = 8, 15
_CORES_FOR_A_CASE, _MOST_LANES = 4, 4


def run_case(case, work, deadline, stop):
    started = time.monotonic()
    if deadline - started < _LEAST_SECONDS_TO_START or stop.is_set():
        return {"case": case.name, "outcome": f"{NOT_STARTED}: {_why(stop)}", "seconds": 0}
    print(f"{case.name}: started", flush=True)
    arguments = [word.replace("{out}", str(work / case.name)) for word in shlex.split(case.command)]
    log = work / f"{case.name}.log"
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [sys.executable, *arguments], env=variables, start_new_session=True, **streams
        )
    limit = min(deadline, started + case.most_seconds)
    while process.poll() is None and time.monotonic() < limit and not stop.wait(0.2):
        pass
    if process.poll() is None:
        outcome = f"stopped: {_why(stop)}"
        _end(process)
    else:
        outcome = _outcome(process.returncode, log)
    print(f"{case.name}: {outcome}, after {(seconds := round(time.monotonic() - started))} s", flush=True)
    return {"case": case.name, "outcome": outcome, "seconds": seconds}


def _why(stop):
    return "interrupted" if stop.is_set() else "out of time"


def _outcome(status, log):
    outcome = f"failed with status {status}" if status else PASSED
    last = "".join(log.read_text(errors="replace").splitlines()[-1:])
    if not last.startswith("=="):
        return outcome
    counts = last.strip("= ").partition(" in ")[0]  # pytest's
    return f"{outcome if status or 'passed' in counts else 'skipped'}: {counts}"


def _end(process):
    """First so that it can close its records."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)


def run_cases(every, work, deadline, lanes):
    stop = threading.Event()

    def hang_up(*_):
        """Printing to a terminal that is gone would raise, before the archive is written."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, hang_up)
    rows = []
    for is_timed in (False, True):
        with ThreadPoolExecutor(1 if is_timed else lanes) as pool:
            chosen = [case for case in every if case.is_timed == is_timed]
            rows += pool.map(lambda case: run_case(case, work, deadline, stop), chosen)
    return pd.DataFrame(rows)


def write_archive(path, every, outcomes, work, machine):
    """`results/` is to be published. `logs/` names this machine's paths, and is for finding faults."""
    (published := work / "results" / machine).mkdir(parents=True)
    for case in every:
        if (work / case.name / records.SWEEP).exists():
            command = case.command.replace(" out={out}", "")
            (work / case.name / COMMAND).write_text(f"python {command}", "utf-8")
            try:
                pack(work / case.name, published / case.name, with_timelines=True)
            except records.READ_ERRORS as error:
                print(f"{case.name}: its records cannot be packed: {format_error(error)}")
        if (work / case.name / COSTS).exists():
            shutil.copy(work / case.name / COSTS, published)
    outcomes.to_csv(published / CASES, index=False)
    with tarfile.open(path, "x:gz") as tar:
        tar.add(work / "results", "results")
        for log in sorted(work.rglob("*.log")):
            tar.add(log, Path("logs", log.relative_to(work)))


def main():
    parser = argparse.ArgumentParser(prog="gpu-kit/run", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the kit itself, on the CPU")
    parser.add_argument(
        "--out", type=Path, default=Path("runs"), help="the archive's folder; by default runs/"
    )
    parser.add_argument("--only", action="append", metavar="CASE", help="may be repeated")
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    options = parser.parse_args()
    deadline = time.monotonic() + SECONDS - (time.time() - options.started)
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not visible_gpus():
        parser.error("torch finds no GPU. See python -m bench doctor, or try the kit itself with --cpu")
    lanes = max(1, min(len(os.sched_getaffinity(0)) // _CORES_FOR_A_CASE, _MOST_LANES))
    every = cases(not options.cpu, lanes)
    if unknown := set(options.only or ()) - {case.name for case in every}:
        parser.error(f"there is no case {min(unknown)}. Use: {', '.join(case.name for case in every)}")
    every = [case for case in every if case.name in (options.only or [case.name])]
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}. Give another --out")
    machine, archive = (
        f"{named_after_its_hardware()}-kit",
        options.out / f"kit-{datetime.now():%Y%m%d-%H%M%S}.tar.gz",
    )
    with tempfile.TemporaryDirectory(prefix="lockstep-kit-") as scratch:
        outcomes = run_cases(every, Path(scratch), deadline, lanes)
        write_archive(archive, every, outcomes, Path(scratch), machine)
        failed = outcomes[~outcomes["outcome"].str.startswith((PASSED, "skipped"))]
        for name in failed["case"]:
            if (log := Path(scratch, f"{name}.log")).exists():
                print(
                    f"\nThe end of {name}.log:",
                    *log.read_text(errors="replace").splitlines()[-15:],
                    sep="\n  ",
                )
    print(
        f"\n{outcomes.to_string(index=False)}\n\nPublish it with: make tables KIT={shlex.quote(str(archive))}"
    )
    return 1 if len(failed) else 0


if __name__ == "__main__":
    sys.exit(main())
