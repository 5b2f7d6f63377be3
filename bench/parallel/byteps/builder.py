"""Builds the patched BytePS, once for each Python, torch and set of patches.

The build is made in a scratch folder under a lock, so that runs which start together wait for one build.
"""

import hashlib
import io
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.errors import BadInput
from bench.parallel.byteps import source, toolchain
from bench.system.cache import Release, cache_dir, cache_lock
from bench.system.console import print_stderr, progress


@dataclass(frozen=True)
class Build:
    """One way of building BytePS, which has a folder of its own in the cache."""

    release: Release = source.RELEASE
    patches: tuple[Path, ...] = source.PATCHES
    cuda: bool = False

    @property
    def folder(self) -> Path:
        """Where it lies, or will. On `sys.path`, this folder provides `import byteps`."""
        digest = hashlib.sha256(self.release.sha256.encode())
        for path in [*self.patches, *sorted(toolchain.STAND_INS.rglob("*.h*")), Path(toolchain.__file__)]:
            digest.update(path.read_bytes())
        python = sysconfig.get_config_var("SOABI")
        name = f"{self.release.version}-{python}-torch{torch.__version__}-{digest.hexdigest()[:12]}"
        return cache_dir() / "byteps" / (f"{name}-cuda" if self.cuda else name)


def ensure_built(archive: str | None = None, build: Build = Build()) -> Path:
    """Return the build's folder, after building it if need be.

    `archive` is a local copy of the latest release, which every build needs for its ZeroMQ.
    """
    folder = build.folder
    archive = archive or os.environ.get(source.ARCHIVE_VARIABLE)
    content = source.read_archive(source.RELEASE, Path(archive).expanduser()) if archive else None
    if folder.exists():
        return folder
    compiler = toolchain.find_compiler()
    cuda = toolchain.find_cuda() if build.cuda else None
    with cache_lock(folder, print_stderr):
        if not folder.exists():
            print_stderr(
                f"Building BytePS {build.release.version}. This happens once and takes a minute or two."
            )
            _build(content or source.downloaded(source.RELEASE), build, compiler, cuda)
    return folder


def _build(latest: bytes, build: Build, compiler: list[str], cuda: toolchain.CudaToolkit | None) -> None:
    folder = build.folder
    prefix = f"{folder.name}.partial-"
    for abandoned in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        _unpack(latest, Path(scratch))
        if build.release != source.RELEASE:
            _unpack(source.downloaded(build.release), Path(scratch))
        tree = Path(scratch, f"byteps-{build.release.version}")
        zeromq = Path(scratch, f"byteps-{source.RELEASE.version}/{toolchain.ZEROMQ}.tar.gz")
        _unpack(zeromq.read_bytes(), tree)
        for patch in build.patches:
            source.apply_patch(patch, tree)
        toolchain.write_ninja_file(tree, compiler, cuda)
        _compile(tree, log=folder.with_name(f"{folder.name}.log"))
        finished = Path(scratch, "finished")
        shutil.copytree(tree / "byteps", finished / "byteps", ignore=shutil.ignore_patterns("*.cc", "*.h"))
        shutil.copy(tree / "LICENSE", finished)
        # The rename is atomic, so a folder that exists is a whole build.
        finished.rename(folder)


def _unpack(archive: bytes, folder: Path) -> None:
    """Write out the plain files, with neither their owners nor their modes. The archive's hash is known."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            file = tar.extractfile(member) if member.isfile() else None
            if file:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(file.read())


def _compile(tree: Path, log: Path) -> None:
    """Run ninja, and show its progress. The log is kept only if it fails."""
    with (
        log.open("w", encoding="utf-8") as kept,
        progress("Compiling BytePS") as advance,
        subprocess.Popen(
            toolchain.ninja_command(),
            cwd=tree,
            env=os.environ | {"NINJA_STATUS": "[%f/%t] "},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as ninja,
    ):
        try:
            for line in ninja.stdout or ():
                kept.write(line)
                status = re.match(r"\[(\d+)/(\d+)\]", line)
                if status:
                    advance(int(status[1]), int(status[2]))
        except BaseException:
            with suppress(ProcessLookupError):
                ninja.send_signal(signal.SIGTERM)  # ninja ends its compilers
            raise
    if ninja.returncode:
        errors = re.findall(r"^.*\berror:.*$", log.read_text("utf-8"), flags=re.MULTILINE)
        raise BadInput(
            f"BytePS did not compile against torch {torch.__version__}"
            f"{': ' + errors[0].strip() if errors else ''}. The whole log is {log}. "
            "Try another compiler with CXX=PATH. The other backends work without BytePS."
        )
    log.unlink()
