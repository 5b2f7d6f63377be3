"""Where the headers and libraries for BytePS's CUDA build are."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.errors import BadInput

_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target", "nccl.h")


@dataclass(frozen=True)
class Cuda:
    includes: list[Path]
    libraries: list[Path]


def find_cuda() -> Cuda:
    """NVIDIA's wheels come first, since theirs are the libraries that torch loads. Then the toolkit."""
    if torch.version.cuda is None:
        raise BadInput(f"BytePS's CUDA build needs a torch with CUDA, not {torch.__version__}. Install one.")
    major, nvcc = torch.version.cuda.partition(".")[0], shutil.which("nvcc")
    roots = sorted((Path(torch.__file__).parent.parent / "nvidia").glob("*"))
    toolkits = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parent.parent, "/usr/local/cuda")
    roots += [Path(root) for root in (*toolkits, "/usr") if root]

    def first(name: str, *folders: str) -> Path:
        places = (place for root in roots for folder in folders for place in root.glob(folder))
        if found := next((place for place in places if (place / name).exists()), None):
            return found
        raise BadInput(
            f"BytePS's CUDA build needs {name}. Install the CUDA {major} toolkit and set CUDA_HOME, "
            "or use device=cpu, or backend=byteps, which serves GPUs without it."
        )

    includes = dict.fromkeys(first(header, "include") for header in _HEADERS)
    names = (f"libcudart.so.{major}", "libnccl.so.2")
    return Cuda(list(includes), [first(name, "lib", "lib64", "lib/*-linux-gnu") / name for name in names])
