"""Makes sure that a case has the very code that its true answer is about, and lays out a copy to run in.

A clone is only read. Data, configs and planted mistakes all go into the copy.
"""

import shlex
import shutil
import subprocess
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from bench.errors import BadInput
from bench.studies.repositories.case import Edit, InstalledPackage, Repository, ScriptCase


def problems_of(case: ScriptCase, clones: Path) -> list[str]:
    """Return what keeps a case from running, as sentences that each name their fix."""
    source, needed, problems = case.source, list(case.packages), []
    if isinstance(source, Repository):
        problems += _problems_of_clone(source, clones / source.folder)
    else:
        needed.append(f"{source.name}=={source.version}")
    for text in needed:
        version = installed_version(text)
        if version is None or not Requirement(text).specifier.contains(version, prereleases=True):
            found = f"{version} is installed" if version else "it is not installed"
            problems.append(f"The study needs {text}, but {found}. Run: pip install {shlex.quote(text)}")
    return problems


def installed_version(requirement: str) -> str | None:
    try:
        return metadata.version(Requirement(requirement).name)
    except metadata.PackageNotFoundError:
        return None


def _problems_of_clone(repository: Repository, clone: Path) -> list[str]:
    check_out = f"git -C {clone} checkout {repository.commit}"
    if not (clone / ".git").exists():
        address = f"https://github.com/{repository.name}"
        return [f"There is no clone of {repository.name}. Run: git clone {address} {clone} && {check_out}"]
    commit = _git(clone, "rev-parse", "HEAD").strip()
    if commit != repository.commit:
        return [f"{clone} is at commit {commit[:7]}, and not at {repository.commit[:7]}. Run: {check_out}"]
    changes = _git(clone, "status", "--porcelain", "--untracked-files=no", "--", *repository.parts)
    if changes:
        first = changes.splitlines()[0][3:]
        return [f"{first} is modified in {clone}. Set the change aside with: git -C {clone} stash"]
    return []


def _git(clone: Path, *arguments: str) -> str:
    # Without this option, even `status` writes to the clone's index.
    command = ["git", "--no-optional-locks", "-C", str(clone), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError as error:
        raise BadInput("This study needs git, to see which commit a clone is at. Install it.") from error
    except subprocess.CalledProcessError as error:
        why = error.stderr.strip().partition("\n")[0]
        raise BadInput(f"git cannot read {clone} ({why}). Clone it again.") from error


def copy_code(source: Repository | InstalledPackage, clones: Path, target: Path) -> None:
    """Copy the files of the commit, and no others, into the new folder `target`. A release needs none.

    Their bytecode comes along, where the user has compiled it, since a sandbox discards what a script caches.
    """
    target.mkdir()
    if isinstance(source, InstalledPackage):
        return
    clone = clones / source.folder
    tracked = [Path(name) for name in _git(clone, "ls-files", "-z", "--", *source.parts).split("\0") if name]
    for folder in {path.parent for path in tracked}:
        (target / folder).mkdir(parents=True, exist_ok=True)
        if (clone / folder / "__pycache__").is_dir():
            shutil.copytree(clone / folder / "__pycache__", target / folder / "__pycache__")
    for path in tracked:
        # A submodule is listed as one path, and a sparse checkout lacks some.
        if (clone / path).is_file() or (clone / path).is_symlink():
            shutil.copy2(clone / path, target / path, follow_symlinks=False)


def apply_edits(edits: Sequence[Edit], root: Path) -> None:
    """Make the edits in the copy at `root`. The last comes first, so that no edit moves another's line."""
    for edit in sorted(edits, key=lambda edit: edit.line, reverse=True):
        path = root / edit.file
        lines = path.read_text("utf-8").split("\n")
        start = edit.line - 1
        indent = lines[start].removesuffix(lines[start].lstrip())
        lines[start : start + edit.replaces] = textwrap.indent(edit.text, indent).split("\n")
        path.unlink()  # so that nothing is written through a link
        path.write_text("\n".join(lines), "utf-8")
