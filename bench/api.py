"""`bench.run` and `bench.load`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd

from bench.config.command import command_for, for_hydra
from bench.config.compose import is_sweep, key_of
from bench.config.fields import TEXT
from bench.config.schema import GROUPS, PLUGGABLE
from bench.errors import BadInput, Exit, RunFailure
from bench.records import PHASES, READ_ERRORS
from bench.records.aliases import ALIASES, current_key
from bench.report.collect import collect_runs, describe_steps_error
from bench.report.runs import Run

_GIVEN = "given_in_python"
_FIGURES = (
    "loss",
    "test_accuracy",
    "step_seconds",
    "samples_per_second",
    "sustained_samples_per_second",
    "peak_memory_bytes",
    "weights_sha256",
)


@dataclass(frozen=True)
class Results:
    runs: pd.DataFrame  # a row for each launch, indexed by its folder's name
    steps: pd.DataFrame  # their steps.csv, with that name in the column `run`
    unreadable: Mapping[str, str]
    folder: Path
    exit_status: int  # the command's, or the highest of the runs'


def run(*overrides: str, config_dir: str | os.PathLike[str] | None = None, **settings: Any) -> Results:
    """`python -m bench`, in a new process. Comma-separated values make a sweep.

    `model`, `dataset`, `loss` and `backend` also take a factory itself, as does `**{"backend.hook": hook}`.
    Bad input raises `BadInput`. A run that fails, or is different, is a row like any other.
    """
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        arguments = list(overrides)
        for key, value in settings.items():
            arguments += _overrides(key, value, Path(scratch))
        given = {key_of(argument): argument.partition("=")[2] for argument in arguments}
        folder = Path(
            given.get("resume") or given.get("out") or f"runs/{datetime.now():%Y%m%d-%H%M%S-%f}"
        ).expanduser()
        flags = ["--multirun"] if is_sweep(arguments) else []
        if config_dir:
            flags += ["--config-dir", os.fspath(config_dir)]
        # The caller's own path, on which pytest or a notebook may have put the factories' folder.
        path = os.pathsep.join([scratch, *(entry or str(Path.cwd()) for entry in sys.path)])
        status, error = _command([*flags, *arguments, f"out={folder}"], path)
    if status == Exit.BAD_INPUT or not folder.exists():
        raise (BadInput if status == Exit.BAD_INPUT else RunFailure)(error or "Nothing was run.")
    return replace(load(folder), exit_status=status)


def load(folder: str | os.PathLike[str]) -> Results:
    """Every record under a folder."""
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
    all_steps = (
        pd.concat(steps, names=["run"]).reset_index("run").reset_index(drop=True) if steps else pd.DataFrame()
    )
    return Results(
        runs, all_steps, found.unreadable, root, int(max(launch.record.exit_status for launch in found.runs))
    )


def _row(launch: Run) -> dict[str, Any]:
    record, found = launch.record, launch.record.finding
    return {
        **{key: launch[key] for key in ("backend", "model", "dataset", "label")},
        "ranks": record.world_size,
        "status": str(record.status),
        "verdict": str(record.verdict),
        "cause": found and str(found.cause),
        "finding": found and found.message,
        "error": record.error,
        "origin": launch.origin,
        **{name: getattr(record, name) for name in _FIGURES},
        **{f"{phase}_seconds": record.phases[phase]["p50"] if record.phases else None for phase in PHASES},
        "command": command_for(launch.fields),
        **{f"config.{key}": value for key, value in launch.fields.items()},
        **{f"config.{old}": launch.fields[new] for old, new in ALIASES.items() if new in launch.fields},
    }


def _overrides(key: str, value: Any, scratch: Path) -> Iterator[str]:
    if callable(value) and key in PLUGGABLE:
        yield f"{key}=custom"
        yield f"{key}.factory={_importable(key, value, scratch)}"
    elif callable(value):
        yield f"{key}={_importable(key, value, scratch)}"
    elif (isinstance(value, str) and ".args" not in key) or (current_key(key) in TEXT and value is not None):
        yield f"{key}={value}"
    elif key in GROUPS:
        raise BadInput(f"{key} takes a name, or a function that makes one. Pass {key}=lambda: ..., say.")
    else:
        yield f"{key}={for_hydra(value)}"


def _importable(key: str, factory: Callable[..., Any], scratch: Path) -> str:
    """Its own name, or one under which the new process finds a pickle of it."""
    if hasattr(factory, "state_dict") and not isinstance(factory, type):
        raise BadInput(
            f"{key} takes a function that makes the {type(factory).__name__}. Pass {key}=lambda: ..., say."
        )
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is factory:
        return f"{module}:{name}"
    module = f"{_GIVEN}_{key.partition('.')[0]}"
    (scratch / f"{module}.py").write_text(
        f"import pickle\n\nfactory = pickle.loads({cloudpickle.dumps(factory)!r})\n"
    )
    return f"{module}:factory"


def _command(arguments: list[str], path: str) -> tuple[int, str]:
    """Its status and its last error. A notebook shows only what goes through `sys.stderr`."""
    error = ""
    with subprocess.Popen(
        [sys.executable, "-m", "bench", *arguments],
        env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                sys.stderr.write(line)
                error = line.removeprefix("error: ").strip() if line.startswith("error: ") else error
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    return process.returncode, error
