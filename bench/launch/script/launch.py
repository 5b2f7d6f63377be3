"""Starts a script's ranks as torchrun would, in a sandbox, with a listener in each process.

A launch may also have companions: copies of the script that run as one process, each in a sandbox of its own.
All processes share one real folder, the mailbox, through which their listeners talk to the launcher.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.prompt import Confirm

from bench.errors import DISK_FULL, BadInput
from bench.launch.log import log_files
from bench.launch.processes import LocalProcesses, Process, started
from bench.launch.script.devices import Devices
from bench.launch.script.standard_input import StandardInput
from bench.probe.inject import SPEC_VARIABLE
from bench.probe.mailbox import Mailbox
from bench.probe.sandbox.keeper import Sandbox, sandboxed
from bench.probe.sandbox.preparations import Preparations
from bench.system.console import print_stderr
from bench.system.processes import LOOPBACK, reserved_port
from bench.system.scratch import remove_tree, scratch_folder
from bench.system.signals import stop_signals_deferred

RANKS = "rank"  # the role of the ranks, whose processes are named rank0, rank1 and so on
_SITE = Path(__file__).with_name("site")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVCLIVE_TEST": "1",
}
# Hugging Face's libraries then take what is in their cache, and fail at once for the rest.
_HUBS_OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"], "1")
# The variables of a job in which the launcher itself runs would be taken for the script's own.
_OF_LAUNCHERS = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "TORCHELASTIC_", "MASTER_", "PET_")
_OF_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# A kernel that allows no more namespaces gives the same error as a full disk.
_BYTES_FOR_A_SANDBOX = 2**26


@dataclass(frozen=True)
class Script:
    """A user's script, with all that stays the same from one of its launches to the next."""

    command: Sequence[str]  # Python's arguments
    ranks: int
    devices: Devices
    timeout: float  # seconds without an update
    allows_network: bool
    preparations: Preparations | None  # for the sandbox; None if the script runs without one
    scratch: Path
    standard_input: StandardInput = field(default_factory=StandardInput)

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


@dataclass(frozen=True)
class Launch:
    """A script whose processes are running."""

    script: Script
    processes: LocalProcesses
    companions: Sequence[str]  # the names of the processes that are no ranks
    mailbox: Mailbox
    sandbox: Sandbox | None  # that of the ranks
    logs: Path

    def log_of(self, name: str) -> str:
        """Return the end of a process's log, without the rank that torch puts before a traceback's lines."""
        return re.sub(r"(?m)^\[rank\d+\]: ?", "", self.processes.last_output(name))


class Relaunch(Exception):
    """The script must be launched again: with these changes, or with none if the sandbox was not ready."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes


def try_sandbox(scratch: Path, allows_network: bool, in_place: bool) -> Preparations | None:
    """Return what a sandbox starts with, or None if there can be none and the user agrees to do without."""
    preparations = Preparations()
    preparations.allow_writing_below(Path.cwd())
    try:
        with (
            _folder_in(scratch) as shared,
            _folder_in(scratch) as layers,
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
    raise BadInput(f"{problem} Run the check in a copy of the folder, with in_place=true.")


@contextmanager
def launched(script: Script, roles: Sequence[Role], logs: Path, spawns: bool = False) -> Iterator[Launch]:
    """Start the processes of each role, and kill them all afterwards. Their logs replace any in `logs`.

    A script that `spawns` its own ranks is started only once for each role.
    """
    logs.mkdir(exist_ok=True)
    for log in logs.glob("*.log"):
        log.unlink()
    unset = [name for name in os.environ if name.startswith(_OF_LAUNCHERS) or name in _OF_RANKS]
    with ExitStack() as stack:
        mailbox = stack.enter_context(_folder_in(script.scratch))
        short_paths = stack.enter_context(scratch_folder())
        processes, sandboxes = [], {}
        for number, role in enumerate(roles):
            # The role's TMPDIR is in the mailbox, behind a link, since the path of a socket must be short.
            private = short_paths / str(number)
            (mailbox / role.name).mkdir()
            private.symlink_to(mailbox / role.name)
            enter = None
            if script.preparations:
                layers = stack.enter_context(_folder_in(script.scratch))
                sandbox = sandboxed(mailbox, layers, script.preparations, script.allows_network)
                sandboxes[role.name] = stack.enter_context(sandbox)
                enter = sandboxes[role.name].enter
            command = [sys.executable, "-u", *script.command, *role.arguments]
            variables = _variables(script, role, spawns, mailbox, private)
            port = stack.enter_context(reserved_port(LOOPBACK))
            for name, own in _as_under_torchrun(script, role, spawns, port).items():
                given = stack.enter_context(script.standard_input.pipe())
                processes.append(Process(name, 0, command, variables | own, enter, unset, given))
        if not sandboxes:
            stack.callback(_kill_descendants, mailbox)
        running = stack.enter_context(started(processes, log_files(logs)))
        # These end first, while the processes that wait for those inside them are still there to reap them.
        for entered in sandboxes.values():
            stack.callback(entered.end)
        companions = [role.name for role in roles if role.name != RANKS]
        yield Launch(script, running, companions, Mailbox(mailbox), sandboxes.get(RANKS), logs)


@contextmanager
def _folder_in(scratch: Path) -> Iterator[Path]:
    """Give a new folder, and free its room for the next launch."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=scratch)).resolve()
    try:
        yield folder
    finally:
        remove_tree(folder)


def _variables(script: Script, role: Role, spawns: bool, mailbox: Path, private: Path) -> dict[str, str]:
    """Return the variables that all processes of a role have. `private` is their temporary folder."""
    ranks = script.ranks if role.name == RANKS else 1
    gpus = script.devices.count(ranks, role.settings.get("gpus_seen", ranks))
    facts = {
        "listener": role.listener,
        "mailbox": str(mailbox),
        "side": role.name,
        "ranks": ranks,
        "gpus": gpus,
        "spawns": spawns,
        "launcher": 0 if script.preparations else os.getpid(),  # a parent outside the sandbox has the id 0
        "timeout": script.timeout,
    }
    return {
        SPEC_VARIABLE: json.dumps({**facts, **role.settings}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(private),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "MLFLOW_TRACKING_URI": f"sqlite:///{private}/mlflow.db",
        **_TRACKERS_OFF,
        **(_HUBS_OFFLINE if script.is_contained else {}),
        **script.devices.variables(gpus, private),
        **role.variables,
    }


def _as_under_torchrun(script: Script, role: Role, spawns: bool, port: int) -> dict[str, dict[str, str]]:
    """Return the name of each of a role's processes, with the variables that torchrun would give it."""
    if spawns:
        return {"script" if role.name == RANKS else role.name: {}}
    names = [f"{RANKS}{rank}" for rank in range(script.ranks)] if role.name == RANKS else [role.name]
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "none"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(len(names)))
    shared |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    return {
        name: shared | dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
        for rank, name in enumerate(names)
    }


def _kill_descendants(mailbox: Path) -> None:
    """Kill the processes of a launch without a sandbox. They are known by the mailbox's path."""
    marker = json.dumps(str(mailbox))
    found = True
    with stop_signals_deferred():
        while found:
            found = False
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    if marker in process.environ().get(SPEC_VARIABLE, ""):
                        process.kill()
                        found = True
