"""The build of Horovod: its gloo controller and its binding to torch, for CPU tensors.

Its own setup.py needs cmake and asks for too old a C++, so the rules are written out for ninja. This file's
hash is part of a build's name: any change to it outdates every cached build.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from bench.parallel.building.builder import Library, LibraryBuild
from bench.parallel.building.rules import Rules, abi_flag, python_headers, torch_headers, torch_libraries
from bench.system.cache import Release

RELEASE = Release("horovod", "0.28.1", "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0")
HOROVOD = Library("Horovod", RELEASE, "LOCKSTEP_HOROVOD_ARCHIVE")
PATCHES = tuple(sorted((Path(__file__).parent / "patches").glob("*.patch")))

# It is a baseline, so it is optimised as upstream does it, also for these instructions if the CPU has them.
_FLAGS = ["-O3", "-DNDEBUG", "-pthread", "-fPIC", "-w", "-DEIGEN_MPL2_ONLY=1", "-DHAVE_GLOO=1"]
_INSTRUCTIONS = ("avx", "f16c", "fma")
_LINKING = ["-Wl,--version-script=horovod.lds", "-Wl,-Bsymbolic-functions", "-Wl,-z,relro,-z,now"]
_GLOO = "third_party/gloo/gloo"
_GLOO_SOURCES = (
    *("algorithm", "allgather", "allgatherv", "allreduce", "alltoallv", "barrier", "broadcast", "context"),
    *("gather", "gatherv", "types", "common/linux", "common/logging"),
    *("rendezvous/context", "rendezvous/store"),
)


def _instructions_of_this_cpu() -> tuple[str, ...]:
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), flags=re.MULTILINE)
    return tuple(name for name in _INSTRUCTIONS if flags and name in flags[1].split())


@dataclass(frozen=True)
class HorovodBuild(LibraryBuild):
    """One way of building Horovod. Hosts may share a cache, so its name has the CPU's instructions."""

    library = HOROVOD
    release: Release = RELEASE
    patches: tuple[Path, ...] = PATCHES
    instructions: tuple[str, ...] = field(default_factory=_instructions_of_this_cpu)

    def _own_files(self) -> list[Path]:
        return [Path(__file__)]

    def _variant(self) -> list[str]:
        return ["cpu", *self.instructions]

    def _write_rules(self, file: Rules) -> None:
        """Compile it as five large files, since most of the time would go into reading the same headers."""
        includes = file.sources("third_party/*/include", "third_party/boost/*/include")
        includes += [Path("third_party/gloo"), Path("third_party/eigen")]
        shared = [*_FLAGS, abi_flag(), *(f"-m{name}" for name in self.instructions)]
        shared += ["-include", "cstdint"]  # which newer compilers no longer bring along with other headers
        shared += [f"-I{folder}" for folder in includes]
        plain = [*shared, "-std=c++14"]
        binding = [*shared, "-std=c++20", *(f"-I{each}" for each in (*torch_headers(), python_headers()))]

        operations = ("collective_operations", "gloo_operations", "operation_manager")
        core = file.sources("horovod/common/*.cc", "horovod/common/gloo/*.cc", "horovod/common/utils/*.cc")
        core.remove(Path("horovod/common/nvtx_op_range.cc"))
        core += [Path(f"horovod/common/ops/{name}.cc") for name in operations]
        gloo = [Path(f"{_GLOO}/{name}.cc") for name in _GLOO_SOURCES]
        tcp = file.sources(f"{_GLOO}/transport/*.cc", f"{_GLOO}/transport/tcp/*.cc")

        objects = file.joined("binding", file.sources("horovod/torch/*.cc"), binding)
        objects += file.joined("core", core, plain)
        objects += file.joined("autotuning", file.sources("horovod/common/optim/*.cc"), plain)
        objects += file.joined("gloo", gloo, plain)
        objects += file.joined("tcp", tcp, plain)
        file.extension("horovod/torch/mpi_lib_v2", objects, [*_LINKING, *torch_libraries()])
