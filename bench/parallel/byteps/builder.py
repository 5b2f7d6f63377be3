"""The builds of BytePS: of either release, and for CPU or GPU tensors."""

from dataclasses import dataclass
from pathlib import Path

from bench.parallel.building.builder import Library, LibraryBuild, unpack
from bench.parallel.building.rules import Rules
from bench.parallel.byteps import source, toolchain
from bench.system.cache import Release, fetch

BYTEPS = Library("BytePS", source.RELEASE, source.ARCHIVE_VARIABLE, needs_openmp=True)


@dataclass(frozen=True)
class Build(LibraryBuild):
    """One way of building BytePS."""

    library = BYTEPS
    release: Release = source.RELEASE
    patches: tuple[Path, ...] = source.PATCHES
    cuda: bool = False

    def _own_files(self) -> list[Path]:
        return [*sorted(toolchain.STAND_INS.rglob("*.h*")), Path(toolchain.__file__)]

    def _variant(self) -> list[str]:
        return ["cuda"] if self.cuda else []

    def _find_tools(self) -> list[str]:
        compiler = super()._find_tools()
        if self.cuda:
            toolchain.find_cuda()
        return compiler

    def _unpack_sources(self, archive: bytes, tree: Path) -> None:
        """Unpack this release, and ZeroMQ from the latest one, since the older release does not have it."""
        unpack(archive, tree.parent)
        if self.release != source.RELEASE:
            unpack(fetch(self.release).read_bytes(), tree.parent)
        latest = tree.with_name(f"byteps-{source.RELEASE.version}")
        unpack((latest / f"{toolchain.ZEROMQ}.tar.gz").read_bytes(), tree)

    def _write_rules(self, file: Rules) -> None:
        toolchain.write_rules(file, toolchain.find_cuda() if self.cuda else None)


def ensure_built(archive: str | None = None, build: Build = Build()) -> Path:
    """Return the folder of a build, by default the one for CPU tensors, after building it if need be."""
    return build.ensure(archive)
