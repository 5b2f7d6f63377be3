"""What a launch is made of: a user's script, the roles in which it runs, and its running processes.

Besides the ranks, a launch may have companions: copies of the script that run as one process, each in a
sandbox of its own. All processes share one real folder, the mailbox, through which they talk to the launcher.
"""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.prompt import Confirm

from bench.errors import DISK_FULL, BadInput
from bench.launch.processes import LocalProcesses
from bench.launch.script.devices import Devices
from bench.launch.script.standard_input import StandardInput
from bench.probe.lines.messages import Program
from bench.probe.mailbox import Mailbox
from bench.probe.sandbox.keeper import Sandbox, sandboxed
from bench.probe.sandbox.preparations import Preparations
from bench.system.console import print_stderr
from bench.system.scratch import remove_tree

# A kernel that allows no more namespaces gives the same error as a full disk.
_BYTES_FOR_A_SANDBOX = 2**26
FOR_ITS_FILES = "The script uses a folder that its sandbox was not ready for, so it is started again."


@dataclass
class Route:
    """What a script's launches have shown of the way to its ranks. Each later launch takes that way."""

    calls_launcher: bool = False  # it was given bare, but has to be run as a line
    spawns: bool = False  # what was started as a rank starts all the ranks itself
    shows_one_gpu: bool = False  # its ranks choose no GPU, so each must see only its own
    programs: dict[str, Program] = field(default_factory=dict)  # by role
    builds: dict[str, str] = field(default_factory=dict)  # the folders of the libraries built for it


@dataclass(frozen=True)
class Seating:
    """Where each rank of a script has to run, if that is not left to the script and its sandbox."""

    ranks_per_node: Sequence[int]  # as the script is to see them
    node: int  # whose ranks this launch starts
    master: tuple[str, int] | None  # where the nodes of a cluster meet, for which they need the real network
    variables: Callable[[int], Mapping[str, str]]  # that a rank gets on top of all others
    enter: Callable[[int], None]  # moves a rank's process to its host, once that is in the sandbox


@dataclass(frozen=True)
class Script:
    """A user's script, with all that stays the same from one of its launches to the next."""

    command: Sequence[str]  # the words after `--`: a script or a module with its arguments, or a launch line
    ranks: int  # unless the line asks for another number
    devices: Devices  # for so many ranks
    timeout: float  # seconds without an update
    allows_network: bool
    preparations: Preparations | None  # for the sandbox; None if the script runs without one
    scratch: Path
    insists_on_ranks: bool = False  # whatever the line asks for
    device: str = "cpu"  # the key by which devices are chosen for another number of ranks
    route: Route = field(default_factory=Route)
    standard_input: StandardInput = field(default_factory=StandardInput)
    seating: Seating | None = None

    @property
    def own_ranks(self) -> range:
        """The numbers of the ranks that are started here."""
        first = sum(self.seating.ranks_per_node[: self.seating.node]) if self.seating else 0
        return range(first, first + self.ranks)

    @property
    def is_contained(self) -> bool:
        """Whether the script can neither change nor send anything."""
        return self.preparations is not None and not self.allows_network


@dataclass(frozen=True)
class Role:
    """What the ranks, or one companion, are to do in a launch."""

    name: str  # `RANKS`, or else the name of the companion's process
    # A function, as `package.module:name`. Each process calls it once it has imported torch, with a dict
    # that has these `settings` and the facts of the launch.
    listener: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    arguments: Sequence[str] = ()  # after the script's own
    variables: Mapping[str, str] = field(default_factory=dict)
    sees_all_gpus: bool = False  # or else a companion sees one
    files: Mapping[str, object] = field(default_factory=dict)  # in the mailbox, if too large for `settings`


@dataclass(frozen=True)
class Launch:
    """A script whose processes are running."""

    script: Script  # with the ranks and devices that its line has led to
    processes: LocalProcesses
    companions: Sequence[str]  # the names of the processes that are no ranks
    mailbox: Mailbox
    sandbox: Sandbox | None  # that of the ranks
    logs: Path
    runs_line: bool = False  # or else the script was given bare
    stopped_lines: Sequence[str] = ()  # the names of the processes that have led to the others
    notes: Sequence[str] = ()  # on what was made of the line

    def log_of(self, name: str) -> str:
        """Return the end of a process's log, without the rank that torch puts before a traceback's lines."""
        return re.sub(r"(?m)^\[rank\d+\]: ?", "", self.processes.last_output(name))


class Relaunch(Exception):
    """The script must be launched again: with these changes, or with none if only its launch must change."""

    def __init__(self, reason: str = "", /, **changes: Any) -> None:
        super().__init__(reason)
        self.reason = reason
        self.changes = changes


class NeedsBuild(Exception):
    """The script imports a library that Lockstep builds. Add it to the route's `builds`, and launch again."""

    def __init__(self, package: str) -> None:
        self.package = package


def try_sandbox(scratch: Path, allows_network: bool, in_place: bool) -> Preparations | None:
    """Return what a sandbox starts with, or None if there can be none and the user agrees to do without."""
    preparations = Preparations()
    preparations.allow_writing_below(Path.cwd())
    try:
        with (
            folder_in(scratch) as shared,
            folder_in(scratch) as layers,
            sandboxed(shared, layers, Preparations(), allows_network),
        ):
            return preparations
    except OSError as error:
        if error.errno in DISK_FULL and shutil.disk_usage(scratch).free < _BYTES_FOR_A_SANDBOX:
            raise BadInput(
                f"The disk that holds {scratch.parent} is full. Set TMPDIR to a folder with more room."
            ) from error
        problem = (
            f"The kernel allows no sandbox here ({error.strerror}). The script would run several times, and "
            "could overwrite checkpoints or upload what it trains."
        )
    if in_place:
        return None
    if sys.stdin.isatty() and sys.stderr.isatty():
        print_stderr(problem)
        if Confirm.ask("Run it all the same?", default=False, console=Console(stderr=True)):
            return None
    raise BadInput(f"{problem} Work in a copy of the folder, with in_place=true.")


@contextmanager
def folder_in(scratch: Path) -> Iterator[Path]:
    """Give a new folder, and free its room for the next launch."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=scratch)).resolve()
    try:
        yield folder
    finally:
        remove_tree(folder)
