"""Finds the tools that a build needs, or says how to install them. `library` is for those messages."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ninja

from bench.errors import BadInput
from bench.parallel.building.rules import python_headers

_TRIAL = "#include <concepts>\nint main() { return 0; }\n"
_TRIAL_WITH_OPENMP = "#include <concepts>\n#include <omp.h>\nint main() { return omp_get_thread_num(); }\n"


def find_compiler(library: str, openmp: bool) -> list[str]:
    """Return the command of a compiler that knows C++20, as torch's headers need, and OpenMP if asked."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    install = (
        "Install g++ 10 or later (apt install g++, dnf install gcc-c++, or without root "
        f"conda install -c conda-forge cxx-compiler), or set CXX to its path. {others_work(library)}"
    )
    if compiler is None:
        missing = f"CXX={shlex.join(chosen)} was not found" if chosen else "none was found"
        raise BadInput(f"Building {library} needs a C++ compiler, and {missing}. {install}")
    if not (python_headers() / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BadInput(
            f"Building {library} needs Python's headers, and {python_headers()} has no Python.h. Install "
            f"them (apt install python{version}-dev, dnf install python{version}-devel), or use a Python "
            f"from conda, uv or pyenv. {others_work(library)}"
        )
    flags = ["-std=c++20", "-fopenmp"] if openmp else ["-std=c++20"]
    with tempfile.TemporaryDirectory() as scratch:
        trial = subprocess.run(
            [*compiler, *flags, "-x", "c++", "-", "-o", f"{scratch}/trial"],
            input=_TRIAL_WITH_OPENMP if openmp else _TRIAL,
            capture_output=True,
            text=True,
        )
    if trial.returncode:
        complaint = next(iter(trial.stderr.splitlines()), f"exit status {trial.returncode}")
        raise BadInput(
            f"Building {library} needs C++20{' and OpenMP' if openmp else ''}, which "
            f"{shlex.join(compiler)} could not compile ({complaint}). {install}"
        )
    return compiler


def ninja_command(library: str) -> list[str]:
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja", path=beside_python)
    if program is None:
        raise BadInput(f"Building {library} needs ninja. Run: pip install ninja. {others_work(library)}")
    return [program, "-j", str(len(os.sched_getaffinity(0)))]


def others_work(library: str) -> str:
    return f"The other backends work without {library}."
