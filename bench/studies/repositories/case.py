"""What the study knows about a script: where it comes from, how it is started, and the true answer."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from bench.records import Cause


@dataclass(frozen=True)
class Repository:
    """A public repository at one commit. Its clone is the folder that `git clone` would make."""

    name: str  # on GitHub, as owner/name
    commit: str  # all 40 digits
    parts: Sequence[str] = ()  # the only files and folders that are needed, if the whole is large

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[2]


@dataclass(frozen=True)
class InstalledPackage:
    """A package that has its training loop inside it, and so runs as it is installed."""

    name: str  # on PyPI
    version: str


@dataclass(frozen=True)
class Truth:
    """The true answer, worked out from the script's source. With no cause, it is `equivalent`."""

    reason: str  # in our own words, with files and lines
    causes: Sequence[Cause] = ()  # every difference from one process that the script has
    # Another name that fits the first cause as well. A loss whose terms each have a normaliser of their own
    # weighs the ranks unequally, and yet no single weight for each rank describes it.
    or_else: Cause | None = None


@dataclass(frozen=True)
class Edit:
    """Our own text, which goes into a copy of a file at `line`, in the place of `replaces` lines.

    It is indented like that line. The lines are counted from 1, in the file as it is at the commit.
    """

    file: str  # from the repository's root
    line: int
    text: str
    replaces: int = 1


@dataclass(frozen=True)
class Plant:
    """A mistake that is made on purpose, and the cause that `check` must name."""

    mistake: str
    cause: Cause
    edits: Sequence[Edit]
    also_true: Sequence[Cause] = ()  # what follows from the same mistake, and so is no false alarm


@dataclass(frozen=True)
class ScriptCase:
    """One script, with all that it needs to run at a tiny size and without a network."""

    name: str
    source: Repository | InstalledPackage
    command: str  # what follows `--`, as for a shell, with relative paths only
    truth: Truth
    # It writes the data and the configs into the folder that it is given, in which the command then starts.
    # It runs in a process of its own, with `variables` set, so it must be a module's function or a `partial`.
    prepare: Callable[[Path], None] | None = None
    packages: Sequence[str] = ()  # that must be installed beyond Lockstep's own, as pip takes them
    settings: str = "steps=4"  # the keys of `check`
    folder: str = "."  # in which the command starts, from the repository's root
    # A PYTHONPATH here is relative to that folder, and goes before the user's own.
    variables: Mapping[str, str] = field(default_factory=dict)
    plant: Plant | None = None

    def planted(self, name: str, plant: Plant) -> Self:
        """Return the same case under a new name, with a mistake in its code."""
        return replace(self, name=name, plant=plant)

    @property
    def line(self) -> str:
        """The command as one would type it at the repository's root."""
        change = [] if self.folder == "." else [f"cd {self.folder} &&"]
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*change, *variables, self.command])
