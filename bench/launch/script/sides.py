"""The processes of one launch: the ranks, as torchrun would start them, and their twin."""

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from bench.config.check import CheckConfig
from bench.launch.log import log_files
from bench.launch.processes import LocalProcesses, Process, started
from bench.launch.script.inject import SPEC_VARIABLE
from bench.launch.script.standard_input import StandardInput
from bench.probe.sandbox.keeper import Sandbox, sandboxed
from bench.probe.sandbox.preparations import Preparations
from bench.system.ports import reserved_port
from bench.system.scratch import remove_tree, scratch_folder
from bench.system.signals import stop_signals_deferred
from bench.verify.twin.mailbox import Mailbox
from bench.verify.twin.messages import ProbeSpec, Side, Strategy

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
# Those of a job in which the check itself runs would be taken for the script's own.
_OF_LAUNCHERS = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "TORCHELASTIC_", "MASTER_", "PET_")
_OF_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class ScriptSpec:
    config: CheckConfig
    script: Sequence[str]
    gpus: Sequence[str]  # by UUID: one for each rank, one for all, or none
    preparations: Preparations | None  # for the sandbox; None if the script runs without one
    standard_input: StandardInput

    @property
    def is_contained(self) -> bool:
        """Whether the script can neither change nor send anything."""
        return self.preparations is not None and not self.config.network


@dataclass(frozen=True)
class Launch:
    spec: ScriptSpec
    strategy: Strategy
    processes: LocalProcesses
    mailbox: Mailbox
    sandboxes: dict[Side, Sandbox]
    scratch: Path
    logs: Path

    def pid_of_rank(self, own_pid: int) -> int | None:
        """Return the launcher's id for the process that knows itself by `own_pid`."""
        return self.sandboxes[Side.RANKS].outer_pid(own_pid) if self.sandboxes else own_pid


@contextmanager
def launched(spec: ScriptSpec, strategy: Strategy, scratch: Path, logs: Path) -> Iterator[Launch]:
    sides = [Side.RANKS, Side.TWIN, *([Side.CONTROL] if strategy.with_control else [])]
    unset = [name for name in os.environ if name.startswith(_OF_LAUNCHERS) or name in _OF_RANKS]
    with ExitStack() as stack:
        mailbox = Mailbox(stack.enter_context(_folder_in(scratch)))
        short_paths = stack.enter_context(scratch_folder())
        processes, sandboxes = [], {}
        for side in sides:
            port = stack.enter_context(reserved_port("127.0.0.1"))
            (mailbox.folder / side).mkdir()
            # The side's TMPDIR is a link to that, since the path of a socket in it must be short.
            (private := short_paths / side[0]).symlink_to(mailbox.folder / side)
            if spec.preparations:
                layers = stack.enter_context(_folder_in(scratch))
                sandbox = sandboxed(mailbox.folder, layers, spec.preparations, spec.config.network)
                sandboxes[side] = stack.enter_context(sandbox)
            enter = sandboxes[side].enter if sandboxes else None
            command = [sys.executable, "-u", *spec.script]
            command += [] if side == Side.RANKS else shlex.split(spec.config.twin_args)
            for name, variables in _environments(spec, strategy, side, mailbox, private, port).items():
                given = stack.enter_context(spec.standard_input.pipe())
                processes.append(Process(name, 0, command, variables, enter, unset, given))
        if not sandboxes:
            stack.callback(_kill_descendants, mailbox)
        running = stack.enter_context(started(processes, log_files(logs)))
        # These end first, while the processes that wait for those inside them are still there to reap them.
        for entered in sandboxes.values():
            stack.callback(entered.end)
        yield Launch(spec, strategy, running, mailbox, sandboxes, scratch, logs)


@contextmanager
def _folder_in(scratch: Path) -> Iterator[Path]:
    """Give a new folder, and free its room for the next launch."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=scratch)).resolve()
    try:
        yield folder
    finally:
        remove_tree(folder)


def _environments(
    spec: ScriptSpec, strategy: Strategy, side: Side, mailbox: Mailbox, private: Path, port: int
) -> dict[str, dict[str, str]]:
    """By the process's name."""
    ranks = spec.config.ranks if side == Side.RANKS else 1
    gpus = spec.gpus[:ranks]
    seen = spec.config.ranks if strategy.sees_all_gpus else ranks
    launcher = 0 if spec.preparations else os.getpid()  # a parent outside the PID namespace has the id 0
    probe = ProbeSpec(
        str(mailbox.folder),
        side,
        ranks,
        spec.config.steps,
        strategy,
        len(gpus),
        seen,
        launcher,
        timeout=spec.config.timeout,
    )
    variables = {
        SPEC_VARIABLE: msgspec.json.encode(probe).decode(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(private),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{uuid}" for uuid in gpus),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32's coarse rounding would hide mistakes
        "MLFLOW_TRACKING_URI": f"sqlite:///{private}/mlflow.db",
        **_TRACKERS_OFF,
        **(_HUBS_OFFLINE if spec.is_contained else {}),
        **({} if gpus else {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}),
    }
    if strategy.spawns:
        return {"script" if side == Side.RANKS else side: variables}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "none"}
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(ranks))
    variables |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    return {
        f"rank{rank}" if side == Side.RANKS else side: variables
        | dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
        for rank in range(ranks)
    }


def _kill_descendants(mailbox: Mailbox) -> None:
    """Without a sandbox, the script's processes are known by the mailbox's path, which they inherit."""
    marker, found = msgspec.json.encode(str(mailbox.folder)).decode(), True
    with stop_signals_deferred():
        while found:
            found = False
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    if marker in process.environ().get(SPEC_VARIABLE, ""):
                        process.kill()
                        found = True
