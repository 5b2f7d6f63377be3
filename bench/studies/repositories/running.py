"""Checks one case: copies its code, makes its data, and runs `check` there, in the sandbox and offline."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
from packaging.requirements import Requirement

from bench import records
from bench.config.check import DEFAULT_RANKS, CheckConfig, read_check
from bench.config.schema import Config
from bench.errors import BadInput, RunFailure
from bench.launch.check.launches import check_script
from bench.records.schema import ScriptCheck
from bench.studies.registry import ANSWERED
from bench.studies.repositories.case import Repository, ScriptCase
from bench.studies.repositories.cases import find_case
from bench.studies.repositories.clones import apply_edits, copy_code, installed_version, problems_of
from bench.system.console import print_stderr
from bench.system.environment import machine
from bench.system.scratch import scratch_folder

_CALL = "import pathlib, pickle, sys; pickle.load(sys.stdin.buffer)(pathlib.Path.cwd())"
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.])(?:\.{1,2}|~)?/(?:[\w.+{}-]+/)+")


def jobs_of_cases(configs: Sequence[Config]) -> list[Callable[[Path], records.Record]]:
    """Return a job for each config's case. Whatever is missing for any of them is said now, all at once."""
    first = configs[0]
    cases = [find_case(config.case or "") for config in configs]
    clones = require_cases(cases, first.clones)
    settings = [f"device={first.device}", f"timeout={first.timeout}"]
    return [partial(check_case, case, clones, settings) for case in cases]


def require_cases(cases: Sequence[ScriptCase], clones: str | None) -> Path:
    """Return the folder of the clones, or refuse with all that is missing for any of the cases."""
    if not clones:
        raise BadInput(
            "This experiment runs other people's scripts. Clone them into one folder, as "
            "docs/studies/repositories.md says, and add clones=FOLDER."
        )
    folder = Path(clones).expanduser().absolute()
    problems = dict.fromkeys(problem for case in cases for problem in problems_of(case, folder))
    if problems:
        raise BadInput("\n".join(problems))
    return folder


@contextmanager
def laid_out(case: ScriptCase, clones: Path) -> Iterator[Path]:
    """Work in a copy of a case's code, with its data and its variables. Give the root of that copy."""
    with scratch_folder(for_sockets=False) as scratch:
        root = scratch.resolve() / "code"
        copy_code(case.source, clones, root)
        apply_edits(case.plant.edits if case.plant else (), root)
        with chdir(root / case.folder), _variables_of(case):
            _prepare(case)
            yield root


def check_case(case: ScriptCase, clones: Path, settings: Sequence[str], folder: Path) -> records.Record:
    """Check a case into `folder`, unless that has its answer already. A failure is an answer too."""
    if (folder / records.RECORD).exists():
        earlier = records.read_record(folder)
        if earlier.status in ANSWERED and "source" in earlier.environment:
            print_stderr("It has finished already.")
            return earlier
    shutil.rmtree(folder, ignore_errors=True)
    with laid_out(case, clones) as root:
        record = _check(case, settings, folder)
    records.write_record(folder, record)
    fields = without_paths(records.read_json(folder / records.RECORD), root)
    fields["environment"] |= _origin_of(case)
    records.write_json(folder / records.RECORD, fields)
    return records.read_record(folder)


def _check(case: ScriptCase, settings: Sequence[str], folder: Path) -> records.Record:
    """Run `check` in the working folder. If it refuses a repository's own launch line, it has failed."""
    command = shlex.split(case.command)
    try:
        config = read_check([*settings, *shlex.split(case.settings)], command)
    except BadInput as refusal:
        folder.mkdir()
        return records.Record(
            config=asdict(CheckConfig(label=case.name)),
            environment=machine(),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            world_size=DEFAULT_RANKS,
            status=records.Status.FAILED,
            error=str(refusal),
            script=ScriptCheck(command),
        )
    return check_script(replace(config, out=str(folder), label=case.name), command)[1]


@contextmanager
def _variables_of(case: ScriptCase) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(case.variables)
    if "PYTHONPATH" in case.variables:
        own = [str(Path(entry).absolute()) for entry in case.variables["PYTHONPATH"].split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*own, before.get("PYTHONPATH")]))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _prepare(case: ScriptCase) -> None:
    """Make the data in another process, so that this one imports none of the repository's libraries."""
    if not case.prepare:
        return
    made = subprocess.run(
        [sys.executable, "-P", "-c", _CALL],  # -P, since a repository may have a bench.py of its own
        input=cloudpickle.dumps(case.prepare),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=False,
    )
    if made.returncode:
        print_stderr(made.stderr.decode(errors="replace"))
        raise RunFailure(f"The data for the case {case.name} could not be made, for the reason above.")


def _origin_of(case: ScriptCase) -> dict[str, object]:
    """Return what the record keeps about the code that was checked."""
    source = case.source
    return {
        "source": source.name,
        "revision": source.commit if isinstance(source, Repository) else source.version,
        "line": case.line,
        "packages": {Requirement(text).name: installed_version(text) for text in case.packages},
    }


def without_paths(value: Any, root: Path) -> Any:
    """Shorten the paths in a record's text, which is published.

    A file of the repository is named from its root, one of a package from the package, and any other alone.
    """
    if isinstance(value, dict):
        return {key: without_paths(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, root) for item in value]
    if not isinstance(value, str):
        return value
    text = value.replace(f"{root}/", "")
    text = re.sub(r"[^\s\"'(]*/(?:site|dist)-packages/", "", text)
    return _FOLDERS_OF_A_PATH.sub("", text)
