"""Compiles the simulator on its first use, and gives the variables that run a process on it.

The runtime needs a C compiler and nothing of CUDA's toolkit. One build serves every Python and every torch.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from bench import simulator
from bench.errors import BadInput
from bench.simulator import kernels
from bench.system.cache import cache_dir, cache_lock, in_cache

_SOURCES = Path(__file__).with_name("runtime")
# Signed sums wrap round and no product is fused with a sum, as in NCCL. C++'s exceptions pass through.
_FLAGS = ("-std=gnu11", "-O2", "-ftree-vectorize", "-fwrapv", "-ffp-contract=off", "-fexceptions")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic-functions")
_PARTS = {
    simulator.CUDA_LIBRARY: (
        *("machine.c", "errors.c", "devices.c", "memory.c", "streams.c"),
        *("nccl_peers.c", "nccl_communicators.c", "nccl_calls.c", "nccl_arithmetic.c"),
    ),
    simulator.NVML_LIBRARY: ("machine.c", "nvml.c"),
    "bin/nvidia-smi": ("machine.c", "nvidia_smi.c"),
}


def prepare() -> dict[str, str]:
    """Build what is missing, and return the variables that a simulated process needs for any number of GPUs.

    Raise `BadInput`, with the fix, if the simulator cannot serve here.
    """
    _require_cuda_build()
    return _variables(ensure_built()) | kernels.environment()


def ensure_built() -> Path:
    """Return the folder of the runtime, after building it if need be."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    # A cache in a home folder may be shared by machines with different C libraries.
    parts = ["runtime", platform.machine(), *platform.libc_ver(), digest.hexdigest()[:12]]
    folder = in_cache("simulator", "-".join(parts))
    if os.pathsep in str(folder):
        raise BadInput(
            f"The simulated GPUs cannot be loaded from {cache_dir()}, since no search path can hold a "
            "colon. Set LOCKSTEP_CACHE to another folder."
        )
    if not folder.exists():
        compiler = _find_compiler()
        with cache_lock(folder):
            if not folder.exists():
                _build(compiler, folder)
    return folder


def _variables(build: Path) -> dict[str, str]:
    """Return the variables that put a build in the place of any real driver.

    The preloaded libraries come before CUDA's and NCCL's own. They have the names of the driver's libraries,
    so whoever opens those gets ours, and no real GPU can be reached.
    """

    def before(name: str, *entries: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(name)]))

    variables = {
        simulator.FOLDER_VARIABLE: str(build),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", build),
        "PATH": before("PATH", build / "bin"),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch compiles some eager operations with Triton
    }
    if " " not in str(build):  # The loader splits this list at spaces. `on_start` then loads them by itself.
        libraries = build / simulator.CUDA_LIBRARY, build / simulator.NVML_LIBRARY
        variables["LD_PRELOAD"] = before("LD_PRELOAD", *libraries)
    return variables


def _require_cuda_build() -> None:
    """Refuse a torch without CUDA's code. It is known by its files, since importing it takes seconds."""
    spec = find_spec("torch")
    libraries = Path(spec.origin).with_name("lib") if spec and spec.origin else None
    if not (libraries and (libraries / "libtorch_cuda.so").exists()):
        raise BadInput(
            "Simulated GPUs need a build of torch for CUDA, and this one is not. Install one, as with pip "
            "install torch from PyPI. It needs neither a GPU nor a driver."
        )


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    candidates = [chosen] if chosen else [["gcc"], ["cc"], ["clang"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    missing = f"CC={shlex.join(chosen)} was not found" if chosen else "none was found"
    raise BadInput(
        f"Building the simulated GPUs needs a C compiler, and {missing}. Install gcc and g++ (apt install "
        "g++, dnf install gcc-c++, or without root conda install -c conda-forge cxx-compiler), or set CC."
    )


def _build(compiler: list[str], folder: Path) -> None:
    prefix = f"{folder.name}.partial-"
    for abandoned in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        finished = Path(scratch, "finished")
        (finished / "bin").mkdir(parents=True)
        for name, sources in _PARTS.items():
            is_library = ".so" in name
            flags = [*_FLAGS, *_LIBRARY_FLAGS, f"-Wl,-soname,{name}"] if is_library else _FLAGS
            command = [*compiler, *flags, *sources, "-o", str(finished / name), "-pthread", "-ldl", "-lm"]
            done = subprocess.run(command, cwd=_SOURCES, capture_output=True, text=True, errors="replace")
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                complaint = errors[0].strip() if errors else f"exit status {done.returncode}"
                raise BadInput(
                    f"{shlex.join(compiler)} could not build the simulated GPUs ({complaint}). Try another "
                    "compiler with CC=PATH."
                )
            if is_library:  # some programs open it without its version
                (finished / name.removesuffix(".1")).symlink_to(name)
        # The rename is atomic, so a folder that exists is a whole build.
        finished.rename(folder)
