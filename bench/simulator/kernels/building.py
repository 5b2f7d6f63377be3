"""Compiles the bridge against the installed torch, once. That takes a C++ compiler, but no CUDA toolkit."""

import hashlib
import os
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.errors import BadInput
from bench.system.cache import cache_lock, in_cache
from bench.system.console import print_stderr

_HERE = Path(__file__).parent
_SOURCES = (_HERE / "bridge.cpp", _HERE / "memory.h")
# Optimizing further would double the wait, and the time goes to torch's own code anyway.
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC")


def build_bridge() -> Path:
    """Return the compiled library's path in the cache, after compiling it if it is not there."""
    spec: Any = find_spec("torch")
    torch = Path(spec.origin).parent
    inputs = b"".join(path.read_bytes() for path in (*_SOURCES, torch / "version.py"))
    digest = hashlib.sha256(inputs + " ".join(_FLAGS).encode()).hexdigest()[:16]
    library = in_cache("simulator", f"kernels-{digest}.so")
    if not library.exists():
        with cache_lock(library):
            if not library.exists():
                _compile(torch, library)
    return library


def _compile(torch: Path, library: Path) -> None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    advice = "Install g++ 10 or later, or set CXX to its path."
    if compiler is None:
        raise BadInput(f"The simulated GPUs need a C++ compiler, and none was found. {advice}")
    print_stderr("Compiling the kernels of the simulated GPUs, once for this torch.")
    unfinished = library.with_suffix(".part")
    paths = ["-isystem", torch / "include", _SOURCES[0], "-o", unfinished, "-L", torch / "lib"]
    command = [*compiler, *_FLAGS, *map(str, paths), "-ltorch_cpu", "-lc10"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        complaint = errors[0] if errors else f"exit status {result.returncode}"
        raise BadInput(f"{shlex.join(compiler)} could not compile the simulated GPUs ({complaint}). {advice}")
    unfinished.rename(library)
