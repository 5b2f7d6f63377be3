"""Reads the words after `--`: a Python script for Lockstep to start on each rank, or a line to run as it is.

Only the beginning is read. What a launcher's options mean is left to the launcher.
"""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BadInput

# Lockstep answers for these programs while a line runs, so they need not be installed. The first kind starts
# one command several times, and the second starts it on other machines.
REPEATING = ("horovodrun", "bpslaunch", "mpirun", "mpiexec")
REMOTE = ("srun", "sbatch", "salloc", "qsub", "bsub", "jsrun", "ssh", "pdsh")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")


@dataclass(frozen=True)
class LaunchLine:
    """A command that can be executed, and the variables that were written before it."""

    command: Sequence[str]
    variables: Mapping[str, str]
    is_bare: bool  # it was only a script or a module, which is to be started as torchrun would


def read_line(words: Sequence[str]) -> LaunchLine:
    """Return what the words ask for, or raise `BadInput` if that cannot be started."""
    variables = {}
    rest = list(words)
    while rest[1:] and (_ASSIGNMENT.match(rest[0]) or (rest[0] == "env" and not rest[1].startswith("-"))):
        name, equals, value = rest.pop(0).partition("=")
        if equals:
            variables[name] = value
    first = rest[0]
    if (first == "-m" and rest[1:]) or _is_python_script(Path(first)):
        return LaunchLine([sys.executable, "-u", *rest], variables, is_bare=True)
    if Path(first).name in REMOTE:
        raise BadInput(why_not_remote(Path(first).name))
    is_program = shutil.which(first, path=search_path(variables.get("PATH", os.environ.get("PATH", ""))))
    if Path(first).name in REPEATING:
        rest[0] = Path(first).name
    elif not is_program and os.path.isfile(first):  # noqa: PTH113 (Path.is_file raises for a long name)
        rest.insert(0, "bash")
    elif not is_program and len(rest) == 1 and " " in first and not _names_only_a_script(first):
        rest = ["bash", "-c", first]
    elif not is_program:
        raise BadInput(_why_not_found(first))
    return LaunchLine(rest, variables, is_bare=False)


def search_path(path: str) -> str:
    """Return a value of PATH under which `python` and `torchrun` are those that lie beside Lockstep."""
    own = Path(sys.executable).parent
    found = shutil.which(Path(sys.executable).name, path=path)
    return path if found and Path(found).parent == own else f"{own}{os.pathsep}{path}"


def why_not_remote(program: str) -> str:
    return (
        f"The line calls {program}, but all ranks have to run on this machine. After -- give the command "
        f"that {program} would start on one node, and any number of ranks as ranks=N."
    )


def _is_python_script(path: Path) -> bool:
    if not os.path.isfile(path) or path.suffix in (".sh", ".bash", ".slurm", ".sbatch"):  # noqa: PTH113
        return False
    if path.suffix == ".py" or not os.access(path, os.R_OK):
        return True
    with path.open("rb") as file:
        first_line = file.readline(256)
    if os.access(path, os.X_OK):
        # An installed command may well be a launcher.
        return b"python" in first_line and path.absolute().parent.name != "bin"
    return not _SHELL.match(first_line)


def _names_only_a_script(text: str) -> bool:
    """Return whether text with spaces is rather the path of a missing script than a shell's command."""
    program = text.split()[0] if text.strip() else ""
    is_known = program in REPEATING or shutil.which(program, path=search_path(os.environ.get("PATH", "")))
    return text.endswith(".py") and not (is_known or _ASSIGNMENT.match(text) or program in ("cd", "export"))


def _why_not_found(first: str) -> str:
    if first.startswith("-") or _ASSIGNMENT.match(first):
        return f"After -- comes a script, -m and a module, or a launch line, and not just {first}."
    if "/" in first or Path(first).suffix:
        return f"There is no script {first} in {Path.cwd()}. Give its path, or -m and a module."
    return (
        f"There is no script or program {first}, in {Path.cwd()}, on PATH or beside {sys.executable}. Give "
        "its path, or install it where Lockstep is."
    )
