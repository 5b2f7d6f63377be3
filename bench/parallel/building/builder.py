"""Builds a patched library, once for each Python, torch and set of patches.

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
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from bench.errors import BadInput
from bench.parallel.building import rules, toolchain
from bench.parallel.building.patches import apply_patch
from bench.system.cache import Release, cache_lock, fetch, in_cache
from bench.system.console import print_stderr, progress


@dataclass(frozen=True)
class Library:
    """A project that we build, with the release of it that every build needs."""

    name: str  # as the messages spell it
    release: Release
    archive_variable: str  # may name a local copy of that release
    needs_openmp: bool = False

    def find_compiler(self) -> list[str]:
        return toolchain.find_compiler(self.name, self.needs_openmp)

    def local_copy(self, path: str | None = None) -> bytes | None:
        """Return the user's own copy of the release, if one is named, and refuse any other file."""
        path = path or os.environ.get(self.archive_variable)
        if not path:
            return None
        release = self.release
        fix = f"It must be {release.file_name} from {release.page}."
        try:
            content = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise BadInput(f"Cannot read the {self.name} archive {path}: {error.strerror}. {fix}") from error
        if not release.matches(content):
            raise BadInput(f"The {self.name} archive {path} does not have the sha256 {release.sha256}. {fix}")
        return content

    def downloaded(self) -> bytes:
        """Return the release, from the cache or from pip's index."""
        try:
            return fetch(self.release).read_bytes()
        except BadInput as error:
            fix = f"Or pass backend.archive=PATH, or set {self.archive_variable}=PATH."
            raise BadInput(f"{error} {fix}") from error


@dataclass(frozen=True)
class LibraryBuild(ABC):
    """One way of building a library, which has a folder of its own in the cache."""

    library: ClassVar[Library]
    release: Release
    patches: tuple[Path, ...]

    @property
    def folder(self) -> Path:
        """Where it lies, or will. On `sys.path`, this folder provides the library's package."""
        digest = hashlib.sha256(self.release.sha256.encode())
        for path in [*self.patches, *self._own_files(), Path(rules.__file__)]:
            digest.update(path.read_bytes())
        python = sysconfig.get_config_var("SOABI")
        parts = [self.release.version, python, f"torch{torch.__version__}", digest.hexdigest()[:12]]
        return in_cache(self.release.project, "-".join([*parts, *self._variant()]))

    def facts(self) -> dict[str, Any]:
        """Return what a record says of this build."""
        return {
            "version": self.release.version,
            "sha256": self.release.sha256,
            "patches": [patch.stem for patch in self.patches],
            "build": "-".join(self._variant()) or "cpu",
        }

    def ensure(self, archive: str | None = None) -> Path:
        """Return the folder, after building it if need be. `archive` is the path of the library's release."""
        folder, library = self.folder, self.library
        content = library.local_copy(archive)
        if folder.exists():
            return folder
        compiler = self._find_tools()
        with cache_lock(folder, print_stderr):
            if not folder.exists():
                title = f"{library.name} {self.release.version}"
                print_stderr(f"Building {title}. This happens once and takes a minute or two.")
                self._build(content or library.downloaded(), compiler)
        return folder

    @abstractmethod
    def _own_files(self) -> list[Path]:
        """Return our files that shape the build besides the patches, such as that of its rules."""

    @abstractmethod
    def _variant(self) -> list[str]:
        """Return the words that tell it from another build of the same sources."""

    @abstractmethod
    def _write_rules(self, file: rules.Rules) -> None: ...

    def _find_tools(self) -> list[str]:
        """Return the compiler, or raise `BadInput` for any tool that is missing."""
        return self.library.find_compiler()

    def _unpack_sources(self, archive: bytes, tree: Path) -> None:
        """Fill `tree`, which has the name of the release's top folder, from the library's archive."""
        unpack(archive, tree.parent)

    def _build(self, archive: bytes, compiler: list[str]) -> None:
        folder, package = self.folder, self.release.project
        prefix = f"{folder.name}.partial-"
        for abandoned in folder.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
            tree = Path(scratch, f"{package}-{self.release.version}")
            self._unpack_sources(archive, tree)
            for patch in self.patches:
                apply_patch(patch, tree)
            with (tree / "build.ninja").open("w", encoding="utf-8") as file:
                self._write_rules(rules.Rules(tree, compiler, file))
            _compile(self.library.name, tree, log=folder.with_name(f"{folder.name}.log"))
            finished = Path(scratch, "finished")
            shutil.copytree(tree / package, finished / package, ignore=shutil.ignore_patterns("*.cc", "*.h"))
            shutil.copy(tree / "LICENSE", finished)
            # The rename is atomic, so a folder that exists is a whole build.
            finished.rename(folder)


def unpack(archive: bytes, folder: Path) -> None:
    """Write out the plain files, with neither their owners nor their modes. The archive's hash is known."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            file = tar.extractfile(member) if member.isfile() else None
            if file:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(file.read())


def _compile(library: str, tree: Path, log: Path) -> None:
    """Run ninja, and show its progress. The log is kept only if it fails."""
    with (
        log.open("w", encoding="utf-8") as kept,
        progress(f"Compiling {library}") as advance,
        subprocess.Popen(
            toolchain.ninja_command(library),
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
            f"{library} did not compile against torch {torch.__version__}"
            f"{': ' + errors[0].strip() if errors else ''}. The whole log is {log}. "
            f"Try another compiler with CXX=PATH. {toolchain.others_work(library)}"
        )
    log.unlink()
