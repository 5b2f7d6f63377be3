"""The tools and the rules by which BytePS's two libraries, the worker's and the server's, are compiled.

Its own setup.py no longer runs, so the rules are written out for ninja. This file's hash is part of a build's
name: any change to it outdates every cached build.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ninja
import torch

from bench.errors import BadInput

STAND_INS = Path(__file__).parent / "include"
ZEROMQ = "zeromq-4.1.4"

# Upstream's -Ofast reorders sums and its -march=native ties the cache to one CPU, so neither is here.
# BytePS converts float16 by type punning, which strict aliasing would break.
_FLAGS = ["-O2", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-w"]
_CUDA_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target", "nccl.h")
_NO_FALLBACK = "The other backends work without BytePS."


@dataclass(frozen=True)
class CudaToolkit:
    """The headers and libraries that the build for GPU tensors needs."""

    includes: list[Path]
    libraries: list[Path]


def find_compiler() -> list[str]:
    """Return the command of a C++ compiler that can build BytePS, or say what to install."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    install = (
        "Install g++ 10 or later (apt install g++, dnf install gcc-c++, or without root "
        f"conda install -c conda-forge cxx-compiler), or set CXX to its path. {_NO_FALLBACK}"
    )
    if compiler is None:
        missing = f"CXX={shlex.join(chosen)} was not found" if chosen else "none was found"
        raise BadInput(f"Building BytePS needs a C++ compiler, and {missing}. {install}")
    if not (_python_headers() / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BadInput(
            f"Building BytePS needs Python's headers, and {_python_headers()} has no Python.h. Install them "
            f"(apt install python{version}-dev, dnf install python{version}-devel), or use a Python from "
            f"conda, uv or pyenv. {_NO_FALLBACK}"
        )
    with tempfile.TemporaryDirectory() as scratch:
        trial = subprocess.run(
            [*compiler, *_FLAGS, "-std=c++20", "-x", "c++", "-", "-o", f"{scratch}/trial"],
            input="#include <concepts>\n#include <omp.h>\nint main() { return omp_get_thread_num(); }\n",
            capture_output=True,
            text=True,
        )
    if trial.returncode:
        complaint = next(iter(trial.stderr.splitlines()), f"exit status {trial.returncode}")
        raise BadInput(
            f"Building BytePS needs C++20 and OpenMP, which {shlex.join(compiler)} could not compile "
            f"({complaint}). {install}"
        )
    return compiler


def find_cuda() -> CudaToolkit:
    """Look in NVIDIA's wheels first, since theirs are the libraries that torch loads, and then further."""
    if torch.version.cuda is None:
        raise BadInput(f"BytePS's CUDA build needs a torch with CUDA, not {torch.__version__}. Install one.")
    major = torch.version.cuda.partition(".")[0]
    nvcc = shutil.which("nvcc")
    roots = sorted((Path(torch.__file__).parent.parent / "nvidia").glob("*"))
    toolkits = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parent.parent, "/usr/local/cuda")
    roots += [Path(root) for root in (*toolkits, "/usr") if root]

    def folder_with(name: str, *folders: str) -> Path:
        for place in (place for root in roots for folder in folders for place in root.glob(folder)):
            if (place / name).exists():
                return place
        raise BadInput(
            f"BytePS's CUDA build needs {name}. Install the CUDA {major} toolkit and set CUDA_HOME, "
            "or use device=cpu, or backend=byteps, which serves GPUs without it."
        )

    includes = dict.fromkeys(folder_with(header, "include") for header in _CUDA_HEADERS)
    names = (f"libcudart.so.{major}", "libnccl.so.2")
    libraries = [folder_with(name, "lib", "lib64", "lib/*-linux-gnu") / name for name in names]
    return CudaToolkit(list(includes), libraries)


def ninja_command() -> list[str]:
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja", path=beside_python)
    if program is None:
        raise BadInput(f"Building BytePS needs ninja. Run: pip install ninja. {_NO_FALLBACK}")
    return [program, "-j", str(len(os.sched_getaffinity(0)))]


def write_ninja_file(tree: Path, compiler: list[str], cuda: CudaToolkit | None) -> None:
    """Write the rules into a patched source tree. Without `cuda`, our own headers stand in for it."""
    torch_root = Path(torch.__file__).parent
    includes = [STAND_INS, _python_headers(), "3rdparty/ps-lite/include", f"{ZEROMQ}/include"]
    includes += cuda.includes if cuda else [STAND_INS / "without_cuda"]
    shared = [*_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    shared += [f"-I{folder}" for folder in includes]
    binding = ["-std=c++20", f"-DHAVE_CUDA={int(bool(cuda))}", "-DBYTEPS_TORCH_VERSION=2000000000"]
    binding += [f"-I{torch_root / 'include'}", f"-I{torch_root / 'include/torch/csrc/api/include'}"]

    def sources(*patterns: str) -> list[Path]:
        return [path.relative_to(tree) for pattern in patterns for path in sorted(tree.glob(pattern))]

    def escaped(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    with (tree / "build.ninja").open("w", encoding="utf-8") as file:
        rules: Any = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]  # its stubs are wrong
        rules.rule("compile", f"{escaped([*compiler, *shared])} $flags -c $in -o $out")
        rules.rule("link", f"{escaped(compiler)} -shared -fopenmp $in -o $out $flags -lpthread -lrt")

        def objects(group: str, files: list[Path], flags: list[str]) -> list[str]:
            outputs = [f"objects/{group}/{source}.o" for source in files]
            for source, output in zip(files, outputs, strict=True):
                rules.build(output, "compile", str(source), variables={"flags": escaped(flags)})
            return outputs

        def library(package: str, inputs: list[str], flags: list[str]) -> None:
            output = f"byteps/{package}/c_lib{sysconfig.get_config_var('EXT_SUFFIX')}"
            flags = ["-Wl,--version-script=byteps.lds", *flags]
            rules.build(output, "link", inputs, variables={"flags": escaped(flags)})

        compressors = sources("byteps/common/compressor/**/*.cc")
        worker = objects("worker", sources("byteps/torch/*.cc"), binding)
        standard = "-std=c++17" if cuda else "-std=c++14"  # CUDA's headers want the later one
        worker += objects("worker", sources("byteps/common/*.cc") + compressors, [standard])
        transport = objects("transport", sources("3rdparty/ps-lite/src/*.cc"), ["-std=c++14"])
        transport += objects("transport", sources(f"{ZEROMQ}/src/*.cpp"), ["-std=c++14"])
        common = (f"byteps/common/{name}.cc" for name in ("common", "cpu_reducer", "logging"))
        server = objects(
            "server",
            sources("byteps/server/*.cc", *common) + [c for c in compressors if "momentum" not in c.name],
            ["-std=c++14", "-DBYTEPS_BUILDING_SERVER"],
        )
        # No rpath: torch is loaded first, so one build serves every environment with this torch.
        torch_libraries = [f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        if cuda:
            torch_libraries += ["-lc10_cuda", *map(str, cuda.libraries)]
        library("torch", worker + transport, torch_libraries)
        library("server", server + transport, [])


def _python_headers() -> Path:
    return Path(sysconfig.get_path("include"))
