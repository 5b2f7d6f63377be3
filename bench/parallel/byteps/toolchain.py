"""The rules by which BytePS's two libraries, the worker's and the server's, are compiled.

Its own setup.py no longer runs, so the rules are written out for ninja. This file's hash is part of a build's
name: any change to it outdates every cached build.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.errors import BadInput
from bench.parallel.building.rules import Rules, abi_flag, python_headers, torch_headers, torch_libraries

STAND_INS = Path(__file__).parent / "include"
ZEROMQ = "zeromq-4.1.4"

# Upstream's -Ofast reorders sums and its -march=native ties the cache to one CPU, so neither is here.
# BytePS converts float16 by type punning, which strict aliasing would break.
_FLAGS = ["-O2", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-w"]
_CUDA_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target", "nccl.h")


@dataclass(frozen=True)
class CudaToolkit:
    """The headers and libraries that the build for GPU tensors needs."""

    includes: list[Path]
    libraries: list[Path]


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


def write_rules(rules: Rules, cuda: CudaToolkit | None) -> None:
    """Write the rules for a patched source tree. Without `cuda`, our own headers stand in for it."""
    includes = [STAND_INS, python_headers(), "3rdparty/ps-lite/include", f"{ZEROMQ}/include"]
    includes += cuda.includes if cuda else [STAND_INS / "without_cuda"]
    shared = [*_FLAGS, abi_flag(), *(f"-I{folder}" for folder in includes)]
    binding = ["-std=c++20", f"-DHAVE_CUDA={int(bool(cuda))}", "-DBYTEPS_TORCH_VERSION=2000000000"]
    binding += [f"-I{folder}" for folder in torch_headers()]
    standard = "-std=c++17" if cuda else "-std=c++14"  # CUDA's headers want the later one

    compressors = rules.sources("byteps/common/compressor/**/*.cc")
    worker = rules.objects("worker", rules.sources("byteps/torch/*.cc"), [*shared, *binding])
    worker += rules.objects("worker", rules.sources("byteps/common/*.cc") + compressors, [*shared, standard])
    messaging = rules.sources("3rdparty/ps-lite/src/*.cc", f"{ZEROMQ}/src/*.cpp")
    transport = rules.objects("transport", messaging, [*shared, "-std=c++14"])
    common = (f"byteps/common/{name}.cc" for name in ("common", "cpu_reducer", "logging"))
    serving = rules.sources("byteps/server/*.cc", *common)
    serving += [compressor for compressor in compressors if "momentum" not in compressor.name]
    server = rules.objects("server", serving, [*shared, "-std=c++14", "-DBYTEPS_BUILDING_SERVER"])

    linking = ["-fopenmp", "-Wl,--version-script=byteps.lds"]
    libraries = torch_libraries()
    if cuda:
        libraries += ["-lc10_cuda", *map(str, cuda.libraries)]
    rules.extension("byteps/torch/c_lib", worker + transport, [*linking, *libraries])
    rules.extension("byteps/server/c_lib", server + transport, linking)
