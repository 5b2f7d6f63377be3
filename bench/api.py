"""The Python interface: `bench.run`, `bench.check` and `bench.load`.

`run` and `check` turn their arguments into a command line, run that in a new process, and read back the
records that it wrote. A new process is needed because workers are forked from a launcher, which must never
have started a thread pool or touched CUDA, and the caller may have done both.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd

from bench.config.check import CheckConfig, read_check
from bench.config.command import command_for, for_hydra
from bench.config.fields import TEXT
from bench.config.hydra_config import alternatives, key_of
from bench.config.schema import GROUPS, PLUGGABLE, key_types
from bench.errors import BadInput, Exit, RunFailure, most_serious
from bench.records import PHASES, READ_ERRORS, RECORD, Finding, Reading, Record, Verdict, read_record
from bench.report import summary
from bench.report.checks import Check, format_check
from bench.report.collect import collect_runs, describe_steps_error
from bench.report.convergence import convergence_table, convergences
from bench.report.runs import Repeats, Run

_FIGURES = (
    "loss",
    "test_accuracy",
    "step_seconds",
    "samples_per_second",
    "sustained_samples_per_second",
    "peak_memory_bytes",
    "weights_sha256",
)
_OF_A_READINGS_RUN = ("backend", "method", "label", "seed", "origin")
# `python -m bench`, but this very package, whatever bench.py lies in the working folder. PYTHONPATH would
# do that too, but the script inherits it.
_MAIN = (
    f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); import bench; "
    "del sys.path[0]; runpy.run_module('bench', run_name='__main__')"
)


@dataclass(frozen=True)
class Results:
    """All the records under one folder, as tables."""

    runs: pd.DataFrame  # a row for each launch, indexed by its folder's name
    steps: pd.DataFrame  # their steps.csv, with that name in the column `run`
    unreadable: Mapping[str, str]  # the reason, for each folder that could not be read
    folder: Path
    exit_status: int  # the command's, or the most serious of the records'
    checks: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row for each check of a script
    readings: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row for each test during a run
    # A row for each method, workload and link among the runs with `target_accuracy`, over their seeds.
    time_to_accuracy: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True, eq=False, repr=False)
class CheckResult:
    """The outcome of a check. It prints as the command's summary, and is true only for exit status 0."""

    verdict: Verdict
    finding: Finding | None
    findings: list[Finding]  # all independent ones, beginning with `finding`
    notes: list[str]
    steps: pd.DataFrame  # the gradient's `error` and its `bound`, at each `step` that was compared
    checked: list[str]
    unchecked: list[str]
    provisos: list[str]  # what a passing verdict leaves open
    folder: Path
    exit_status: int
    _summary: str

    def __bool__(self) -> bool:
        return self.exit_status == Exit.DONE

    def __repr__(self) -> str:
        return self._summary


def run(
    *overrides: str | os.PathLike[str],
    script: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    config_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Results:
    """Run `python -m bench` in a new process. Comma-separated values make a sweep.

    A group such as `model` or `optimizer` also takes a factory itself, as does `**{"backend.hook": hook}`.
    Your own script follows "--", as on the command line, or is given as `script=["train.py", "--fast"]`.
    Bad input raises `BadInput`. A run that fails, or is different, is a row like any other.
    """
    arguments, after_keys = _split_off_script(list(map(str, overrides)), script)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        for key, value in settings.items():
            arguments += _overrides(key, value, Path(scratch))
        given = {key_of(argument): argument.partition("=")[2] for argument in arguments}
        folder = _folder(given.get("resume") or given.get("out"))
        flags = ["--multirun"] if any(len(alternatives(argument)) > 1 for argument in arguments) else []
        if config_dir:
            flags += ["--config-dir", os.fspath(config_dir)]
        # The caller's own path, on which pytest or a notebook may have put the factories' folder.
        path = os.pathsep.join([scratch, *(entry or str(Path.cwd()) for entry in sys.path)])
        command = [*flags, *arguments, f"out={folder}", *after_keys]
        if after_keys and given.keys().isdisjoint(["backend.hook", "backend.factory"]):
            status = _python(["-P", "-c", _MAIN, *command], folder)  # the script would inherit the path
        else:
            status = _python(["-m", "bench", *command], folder, PYTHONPATH=path, PYTHONUNBUFFERED="1")
    return replace(load(folder), exit_status=status)


def check(*script: str | os.PathLike[str], **settings: Any) -> CheckResult:
    """Run `python -m bench check` in a new process, as in `check("train.py", "--its", "arguments", ranks=2)`.

    The words may also be a launch line, or one string for a shell: `check("torchrun train.py | tee log")`.
    Bad input raises `BadInput`. A script that fails, or is different, gives a result like any other.
    """
    words = list(map(str, script))
    arguments = [_check_setting(key, value) for key, value in settings.items()]
    folder = _folder(read_check(arguments, words).out)
    status = _python(["-P", "-c", _MAIN, "check", *arguments, f"out={folder}", "--", *words], folder / RECORD)
    record = read_record(folder)
    found = Check(folder, record)
    return CheckResult(
        verdict=found.verdict,
        finding=record.finding,
        findings=record.findings,
        notes=record.notes,
        steps=pd.DataFrame(list(map(vars, found.script.steps)), columns=["step", "error", "bound"]),
        checked=found.script.checked,
        unchecked=found.script.unchecked,
        provisos=found.script.provisos,
        folder=folder,
        exit_status=status,
        _summary=format_check(record, folder).strip(),
    )


def load(folder: str | os.PathLike[str]) -> Results:
    """Read every record under a folder."""
    root = Path(folder).expanduser()
    with collect_runs([root]) as found:
        steps = {}
        for launch in found.runs:
            try:
                steps[found.names[launch.folder]] = launch.steps
            except READ_ERRORS as error:
                found.unreadable[found.names[launch.folder]] = describe_steps_error(error)
        index = pd.Index([found.names[launch.folder] for launch in found.runs], name="run")
        runs = pd.DataFrame([_row(launch) for launch in found.runs], index)
        index = pd.Index([found.names[one.folder] for one in found.checks], name="check")
        checks = pd.DataFrame(list(map(_check_row, found.checks)), index)
        readings = pd.DataFrame(
            [row for launch in found.runs for row in _reading_rows(launch, found.names[launch.folder])],
            columns=["run", *_OF_A_READINGS_RUN, *(member.name for member in fields(Reading))],
        )
        to_accuracy = convergence_table(convergences(found.runs)).raw.infer_objects()
    all_steps = (
        pd.concat(steps, names=["run"]).reset_index("run").reset_index(drop=True) if steps else pd.DataFrame()
    )
    statuses = [summary.exit_status(found.runs), *(one.record.exit_status for one in found.checks)]
    status = int(most_serious(statuses))
    return Results(runs, all_steps, found.unreadable, root, status, checks, readings, to_accuracy)


def _split_off_script(
    words: list[str], script: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
) -> tuple[list[str], list[str]]:
    """Return the overrides, and the end of the command line: "--" and the script, if there is one."""
    given = [str(script)] if isinstance(script, str | os.PathLike) else list(map(str, script))
    if "--" not in words:
        return words, ["--", *given] if given else []
    if given:
        raise BadInput('The script is given twice, after "--" and as script=. Leave one out.')
    return words[: words.index("--")], words[words.index("--") :]


def _folder(out: str | None) -> Path:
    return Path(out or f"runs/{datetime.now():%Y%m%d-%H%M%S-%f}").expanduser()


def _outcome(record: Record) -> dict[str, Any]:
    """Return the columns that the rows of runs and of checks share."""
    return {
        "ranks": record.world_size,
        "status": str(record.status),
        "verdict": str(record.verdict),
        "cause": record.finding and str(record.finding.cause),
        "finding": record.finding and record.finding.message,
        "error": record.error,
    }


def _row(launch: Run) -> dict[str, Any]:
    record, phases = launch.record, Repeats([launch]).phases
    return {
        "backend": launch.own_strategy or launch["backend"],
        **{key: launch[key] for key in ("model", "dataset", "label")},
        "script": launch["script"] and shlex.join(launch["script"]),
        **_outcome(record),
        "origin": launch.origin,
        "notes": " ".join(record.notes),
        "whole_batch_error": record.whole_batch and record.whole_batch.error,
        "gradient_error": record.basis and record.basis.gradient_error,
        "drift": record.basis and record.basis.drift,
        **{name: launch.figure(name) for name in _FIGURES},
        **{f"{phase}_seconds": phases.get(phase) for phase in PHASES},
        **{f"{name.replace(' ', '_')}_bytes": value for name, value in launch.memory.items()},
        "command": command_for(launch.fields),
        **{f"config.{key}": value for key, value in launch.fields.items()},
    }


def _reading_rows(launch: Run, name: str) -> list[dict[str, Any]]:
    values = (launch["backend"], launch.backend, launch["label"], launch["seed"], launch.origin)
    of_run = {"run": name, **dict(zip(_OF_A_READINGS_RUN, values, strict=True))}
    return [of_run | vars(reading) for reading in launch.record.readings]


def _check_row(found: Check) -> dict[str, Any]:
    return {
        "label": found.label,
        "script": shlex.join(found.script.command),
        **_outcome(found.record),
        "verdict": str(found.verdict),
        "causes": ", ".join(str(finding.cause) for finding in found.record.findings) or None,
        "provisos": found.script.joined_provisos or None,
        "step": found.record.finding and found.record.finding.step,
        "command": found.command,
        **{f"config.{key}": value for key, value in found.record.config.items()},
    }


def _check_setting(key: str, value: Any) -> str:
    is_text = dict(key_types(CheckConfig)).get(key) is str
    if is_text and isinstance(value, list | tuple):
        raise BadInput(f"{key} takes one string. Pass {key}={shlex.join(map(str, value))!r}.")
    return f"{key}={value if isinstance(value, str | os.PathLike) else for_hydra(value)}"


def _overrides(key: str, value: Any, scratch: Path) -> Iterator[str]:
    """Yield the overrides for one keyword of `run`. A string is passed as if typed, so it may be a sweep."""
    if callable(value) and key in PLUGGABLE:
        yield f"{key}=custom"
        yield f"{key}.factory={_importable(key, value, scratch)}"
    elif callable(value):
        yield f"{key}={_importable(key, value, scratch)}"
    elif (isinstance(value, str) and ".args" not in key) or (key in TEXT and value is not None):
        yield f"{key}={value}"
    elif key in GROUPS:
        raise BadInput(f"{key} takes a name, or a function that makes one. Pass {key}=lambda: ..., say.")
    else:
        yield f"{key}={for_hydra(value)}"


def _importable(key: str, factory: Callable[..., Any], scratch: Path) -> str:
    """Return the factory's own `module:name`, or that of a pickle of it, which is written to `scratch`."""
    if hasattr(factory, "state_dict") and not isinstance(factory, type):
        raise BadInput(
            f"{key} takes a function that makes the {type(factory).__name__}. Pass {key}=lambda: ..., say."
        )
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is factory:
        return f"{module}:{name}"
    module = f"given_in_python_{key.partition('.')[0]}"
    (scratch / f"{module}.py").write_text(
        f"import pickle\n\nfactory = pickle.loads({cloudpickle.dumps(factory)!r})\n"
    )
    return f"{module}:factory"


def _python(arguments: list[str], output: Path, **variables: str) -> int:
    """Run Python, and return its status. Raise its last error if the input was bad, or it left no `output`.

    What it prints is copied to `sys.stderr`, since a notebook does not show a child's own streams.
    """
    error = ""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                sys.stderr.write(line)
                if line.startswith("error: "):
                    error = line.removeprefix("error: ").strip()
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    if process.returncode == Exit.BAD_INPUT:
        raise BadInput(error or "Nothing was run.")
    if not output.exists():
        raise RunFailure(error or "Nothing was run.")
    return process.returncode
